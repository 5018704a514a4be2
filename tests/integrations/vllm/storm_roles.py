"""The processes of the kill storm. Each is forked from a parent that has done its imports.

A role's `live` runs until it is killed. It checks all that it reads, and reports what it has done.
"""

import contextlib
import fcntl
import itertools
import json
import os
import random
import select
import signal
import threading
import time
import traceback
import zlib
from collections import Counter
from multiprocessing import RawArray, RawValue, parent_process

from daemons import invoke
from support import KIB, as_engine, chain

import shmcache
from shmcache._pool.location import Location
from shmcache._pool.mapping import Pool
from shmcache.cli.daemon import daemon

HANG_SECONDS = 60
CHATS, CHAT_TOKENS, WEIGHTS = 15, 120, 2
TALKING = 3  # So many numbered tenants send requests at any time.
STEADY = 1_000_000  # This tenant is never silent, and is purged all the same.


def salt_of(tenant):
    return f"<tenant {tenant}>" if tenant else None


class World:
    """What the processes share. Tenants fall silent in the order of their numbers, from 1."""

    def __init__(self, pool, folder, server_url):
        self.pool, self.folder, self.server_url = str(pool), folder, server_url
        self.silent, self.purged = RawValue("i"), RawValue("i")
        #: Whether KV ages quickly and namespaces are cleared, which would hide a failed purge.
        self.is_harsh = RawValue("b")
        #: This ends the parents. The exception of a signal could be lost in a fork's handlers.
        self.is_over = RawValue("b")
        self.chats = [RawArray("i", CHAT_TOKENS) for _ in range(CHATS)]

    @contextlib.contextmanager
    def lock(self, kind):
        with open(self.folder / "tenants.lock", "a") as file:
            fcntl.flock(file, kind)
            yield

    @contextlib.contextmanager
    def tenant(self, number):
        """Gives a tenant, or 0 for none, that does not fall silent during the block.

        A `number` stands for the same tenant until that falls silent.
        """
        with self.lock(fcntl.LOCK_SH):
            first = self.silent.value + 1
            talking = [first + (place - first) % TALKING for place in range(TALKING)]
            yield [0, STEADY, *talking][number % (TALKING + 2)]

    def daemon_flags(self, max_age):
        flags = ["--min-chunk", "8KiB", "--tenant-quota", "768KiB", "--max-age", max_age]
        flags += ["--disk", str(self.folder / "disk"), "--disk-size", "256MiB"]
        # Erasure waits for the pins of those who were killed.
        return [*flags, "--remote", self.server_url, "--pin-timeout", "2"]


class Role:
    """It is killed after up to `reports` reports and `delay` seconds. The next follows `pause`."""

    reports, delay, pause = 0, 0.0, 0.0

    def __init__(self, world):
        self.world = world

    def prepare(self):
        """Does in the parent what would make each life costly."""

    def kill_repeatedly(self, seed, storming, results):
        """Sends the counts of each life, or the text of a failure, and None after each storm."""
        name, rng = type(self).__name__, random.Random(seed)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # So it kills its child first.
        with open(self.world.folder / f"{name}.log", "a") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        try:
            self.prepare()
            results.put(None)
            while parent_process().is_alive() and not self.world.is_over.value:
                if not storming.wait(1):
                    continue
                while storming.is_set() and parent_process().is_alive():
                    counts = self._one_life(rng, storming)
                    results.put(counts + Counter(["kills", f"{name} kills"]))
                    time.sleep(self.pause)
                results.put(None)
        except Exception:
            results.put(f"{name}: {traceback.format_exc()}")

    def _one_life(self, rng, storming):
        (reader, writer), seed = os.pipe(), rng.random()

        def report(counts):
            os.write(writer, json.dumps(counts).encode() + b"\n")

        if not (pid := os.fork()):
            try:
                self.live(random.Random(seed), report)
            except BaseException:
                report(traceback.format_exc())
            finally:
                os._exit(1)
        os.close(writer)
        with open(reader, "rb", buffering=0) as pipe:
            try:
                wanted, text = rng.randint(0, self.reports), b""
                while text.count(b"\n") < wanted and storming.is_set():
                    assert select.select([pipe], [], [], HANG_SECONDS)[0], "it hangs"
                    if not (more := pipe.read(1 << 16)):
                        break
                    text += more
                time.sleep(self.delay * rng.random() ** 2)
            finally:
                os.kill(pid, signal.SIGKILL)
                status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            reports = list(map(json.loads, (text + pipe.read()).splitlines()))
        for counts in reports:
            assert isinstance(counts, dict), counts
        assert status == -signal.SIGKILL, f"it ended by itself, with {status}"
        return sum(map(Counter, reports), Counter())


class Daemon(Role):
    """On a tmpfs of 40 MiB, the small sizes are moved beside each other, and the rest in place."""

    reports, delay = 6, 0.3

    def live(self, rng, report):
        size = f"{rng.choice([16, 17, 18] * 3 + [26])}MiB"
        flags = self.world.daemon_flags("3s" if self.world.is_harsh.value else "1h")
        reader, writer = os.pipe()
        os.dup2(writer, 1)
        threading.Thread(target=self._report_once_ready, args=(reader, report)).start()
        daemon(["--pool", self.world.pool, "--size", size, *flags])

    def _report_once_ready(self, output, report):
        report({"resizes": b"resized" in os.read(output, 4096)})
        while True:
            time.sleep(0.3)
            report({})


class Operator(Role):
    """Clears, and purges each tenant that it has silenced. A purge that is killed is repeated."""

    reports, delay, pause = 2, 0.2, 0.05

    def live(self, rng, report):
        world = self.world
        if rng.random() < 0.8:
            report(self._clear_something(rng))
        while True:
            with world.lock(fcntl.LOCK_EX):
                world.silent.value = tenant = world.purged.value + 1
            if has_cleared := self._clear("--tenant", salt_of(tenant)):
                world.purged.value = tenant
            report({"purges": has_cleared})

    def _clear_something(self, rng):
        if not self.world.is_harsh.value or rng.random() < 0.2:
            return {"purges": self._clear("--tenant", salt_of(STEADY))}
        names = ["default"]
        with contextlib.suppress(shmcache.PoolNotFound):
            names += [it.name for it in Pool.open(Location.of(self.world.pool)).stats().namespaces]
        return {"clears": self._clear("--namespace", rng.choice(names))}

    def _clear(self, *flags):
        """A clear that finds no daemon counts, since it promises to reach the tiers later."""
        done = invoke("clear", "--pool", self.world.pool, *flags)
        time.sleep(0.1)
        return done.exit_code == 0 or "the clear is not complete" in done.output


class Client(Role):
    """Uses the Python API. A value repeats its key, which has the tenant's salt in it."""

    reports, delay, pause = 5, 0.004, 0.02

    @staticmethod
    def value(key):
        return key.ljust(32) * (128 + zlib.crc32(key) % (2 * KIB))

    def live(self, rng, report):
        while True:
            try:
                cache = shmcache.attach(self.world.pool, timeout=0)
            except shmcache.PoolNotFound:
                time.sleep(0.05)
                report({})
                continue
            with cache:
                while not cache.replaced():
                    report(self._use(cache, rng))

    def _use(self, cache, rng):
        if (purged := self.world.purged.value) and rng.random() < 0.1:
            salt = salt_of(rng.randint(max(1, purged - 2), purged))
            found = cache.prefetch(chain(f"{salt}{rng.randrange(4)}", 1), timeout=0.02).result()
            assert not found or cache.replaced(), f"{salt} is back"
            return {"reads of purged tenants": 1}
        with self.world.tenant(rng.choice([0, 1, 1, 1, 2, 3, 4])) as tenant:
            salt, prompt = salt_of(tenant), rng.randrange(rng.choice([4, 20] if tenant else [400]))
            keys = chain(f"{salt}{prompt}", rng.randint(1, 6))
            if rng.random() < 0.5:
                cache.put_prefix(keys, map(self.value, keys), tenant=salt)
                cache.retain(keys, rng.choice([0] * 9 + [5]))
                return {}
        tiers = rng.choice([["disk", "remote"], ["remote"]])
        with contextlib.closing(as_engine(cache).start_prefetch(keys, timeout=1, tiers=tiers)):
            time.sleep(0.02)
            found = [(key, value) for key in keys if (value := cache.get(key))]
        assert all(value == self.value(key) for key, value in found), "wrong bytes"
        return {"client hits": len(found)}


class Engine(Role):
    """vLLM's scheduler, and simulated layers that fail on KV of other weights or another salt."""

    reports, delay, pause = 8, 0.02, 0.1

    def __init__(self, world, model):
        super().__init__(world)
        self.model = model

    def prepare(self):
        from simulated_groups import Full, State, Window
        from simulation import Shape, Simulation, make_config
        from vllm.config import KVEventsConfig

        sizes = {"width": 32, "blocks": 120}
        shapes = [
            Shape(async_scheduling=True, **sizes),
            Shape((Full(), Window(12)), tp=2, **sizes),
            Shape((Full(), State()), **sizes),
        ]
        self.endpoint = f"ipc://@shmcache-storm-{os.getpid()}"
        options = {"prefetch_timeout": 0.1}  # These layers are too quick to be worth a wait.
        self.engines = [
            (make_config(self.model, self.world.pool, it, options), it) for it in shapes
        ]
        for config, shape in self.engines:
            # vLLM imports much only when it is first used.
            with contextlib.closing(Simulation(config, shape, late=False)) as sim:
                sim.run(range(20))
            config.kv_events_config = KVEventsConfig(True, publisher="zmq", endpoint=self.endpoint)

    def live(self, rng, report):
        from simulation import Simulation
        from strict_router import Router

        kind = rng.randrange(len(self.engines))
        sim = Simulation(*self.engines[kind], late=False, seed=rng.random())
        router, weights = Router(self.endpoint), 0
        sim.watch_loads(lambda load: sim.counts.update({"loaded tails": bool(load.tail)}))
        for turn in itertools.count():
            before, announced = sim.counts.copy(), len(router.stores["CPU"])
            if rng.random() < (0.05 if turn else 0.8):
                while sim.scheduler.get_num_unfinished_requests():  # Their saves may go on.
                    sim.step()
                weights = rng.randrange(WEIGHTS)
                for worker in sim.workers:
                    worker.model.layer.weight.data.fill_(weights)
                sim.counts["weight updates"] += 1
            self._chat(sim, rng, weights, rng.randrange(kind, CHATS, len(self.engines)))
            while sim.scheduler.get_num_unfinished_requests() > rng.randrange(3):
                computed = sim.counts["computed_tokens"]
                sim.step()
                if computed == sim.counts["computed_tokens"]:
                    time.sleep(0.002)
            router.listen()
            sim.counts["announced blocks"] += len(router.stores["CPU"]) - announced
            done = sim.counts - before
            done["hit_tokens with new weights"] = done["hit_tokens"] if weights else 0
            del done["peak_blocks"]
            report(done)

    def _chat(self, sim, rng, weights, number):
        """Goes on with a chat of any engine of this kind, at times as another tenant."""
        from tiny_models import VOCABULARY

        chat = self.world.chats[number]
        history = list(itertools.takewhile(bool, chat))
        kept = len(history) if len(history) < CHAT_TOKENS - 30 else rng.randrange(20)
        prompt = history[:kept] + rng.choices(range(1, VOCABULARY), k=rng.randint(1, 15))
        with self.world.tenant(number + (rng.random() < 0.15)) as tenant:
            tokens = sim.add(
                prompt,
                rng.randint(1, 6),
                variant=tenant % 61 * WEIGHTS + weights,
                cache_salt=salt_of(tenant),
                params={
                    "retain_seconds": rng.choice([None] * 4 + [0, 0, 2, 60]),
                    "kv_load_tiers": rng.choice([None, [{"locality": "REMOTE"}]]),
                },
            )
        chat[:] = tokens + [0] * (CHAT_TOKENS - len(tokens))


class LastingEngine(Engine):
    """It lives through purges and resizes."""

    reports, delay = 80, 0.1

    def live(self, rng, report):
        super().live(rng, lambda counts: (report(counts), time.sleep(0.06)))
