"""Whether a hit is ever worse than a miss: vLLM's real scheduler under bursts, with no model.

Each workload runs with no connector, with ours, and with vLLM's own OffloadingConnector. Every
copy of either connector ends during the step after the one that planned it. The figures are
counts, so they do not depend on this machine. The exit status is 1 if ours needs over 10% more
steps, preemptions or peak KV than no connector.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

os.environ["VLLM_LOGGING_LEVEL"] = "CRITICAL"
sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
sys.path.insert(0, str(Path(__file__).parents[2] / "tests/integrations/vllm"))
from daemons import Daemon
from simulated_groups import Idle
from simulation import BareWorker, Shape, Simulation, make_config
from tiny_models import prompt, write_model
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import OffloadingWorkerMetadata
from vllm.v1.outputs import KVConnectorOutput

import shmcache

ENGINE = Shape((Idle(),), block=16, blocks=4096, step_tokens=2048, max_tokens=8192, max_requests=16)
TIGHT = replace(ENGINE, blocks=512)
#: With KV this wide, a pool of 16 MiB holds about eight prompts of 2,048 tokens.
WIDE = replace(ENGINE, width=56)
OUTPUT_TOKENS = 64
TOLERANCE = 1.1
LIMITED = ("steps", "preemptions", "peak_blocks")


@dataclass
class Workload:
    shape: Shape
    #: These prompts are in the cache at the start, but not in the engine.
    cached: list
    prompts: list
    #: The requests arrive so many steps apart.
    interval: int = 0
    pool_size: str = "128MiB"
    on_disk: bool = False


def workloads():
    prefix = prompt(1536, "prefix")
    shared = [prefix + prompt(100, seed) for seed in range(16)]
    distinct = [prompt(2040 + seed, seed) for seed in range(24)]
    long = [prompt(6000, f"long {seed}") for seed in range(24)]
    overlapped = replace(ENGINE, async_scheduling=True)
    return {
        "16 at once, one cached prefix": Workload(ENGINE, [prefix], shared),
        "the same, tight KV": Workload(replace(TIGHT, blocks=240), [prefix], shared),
        "24 at once, all cached": Workload(ENGINE, distinct, distinct),
        "the same, async scheduling": Workload(overlapped, distinct, distinct),
        "the same, tight KV ": Workload(TIGHT, distinct, distinct),
        "24 at once, half cached": Workload(ENGINE, distinct[::2], distinct),
        "24 at once, none cached, tight KV": Workload(TIGHT, [], distinct),
        "24 at once, none cached, full pool": Workload(WIDE, long[:4], distinct, pool_size="16MiB"),
        "24 long prompts, all cached": Workload(replace(ENGINE, blocks=16384), long, long),
        "one every 8 steps, all cached": Workload(ENGINE, distinct, distinct, interval=8),
        "24 at once, on disk; the pool holds 8": Workload(
            WIDE, distinct, distinct, pool_size="16MiB", on_disk=True
        ),
    }


class OffloadingWorker(BareWorker):
    """Reports each job of vLLM's connector in the next step, and moves nothing."""

    loads, stores = {}, {}

    def step(self, output, plan, work):
        ended = dict.fromkeys([*self.loads, *self.stores], 1)
        loaded = {job.req_id for job in self.loads.values()}
        self.loads, self.stores = plan.load_jobs, plan.store_jobs
        report = OffloadingWorkerMetadata(ended) if ended else None
        return KVConnectorOutput(finished_recving=loaded, kv_connector_worker_meta=report)


def fill(sim, prompts, after_each=lambda: None):
    for tokens in prompts:
        sim.run([*tokens, 1])
        after_each()


def measure(sim, workload):
    assert sim.scheduler.reset_prefix_cache()
    sim.counts = type(sim.counts)(requests=sim.counts["requests"])
    for tokens in workload.prompts:
        sim.add(tokens, OUTPUT_TOKENS)
        sim.steps(workload.interval, release=100)
    while sim.scheduler.requests:
        sim.step(release=100)
        if workload.on_disk and sim.scheduler.connector:
            time.sleep(0.01)  # The disk works while a real step would compute.
    return sim.counts


def without_connector(model, workload):
    config = make_config(model, None, workload.shape)
    return measure(Simulation(config, workload.shape, worker=BareWorker), workload)


def with_offloading(model, workload):
    if workload.on_disk:
        return None  # Its lower tiers need its real workers.
    transfer = KVTransferConfig(
        kv_connector="OffloadingConnector",
        kv_role="kv_both",
        kv_connector_extra_config={"cpu_bytes_to_use": 1 << 28},
    )
    config = make_config(model, None, workload.shape, kv_transfer_config=transfer)
    with contextlib.closing(Simulation(config, workload.shape, worker=OffloadingWorker)) as sim:
        fill(sim, workload.cached)
        return measure(sim, workload)


def with_shmcache(model, workload):
    pool = f"bench-traffic-{os.getpid()}"

    @contextlib.contextmanager
    def engine(size=None):
        config = make_config(model, pool, workload.shape, {"chunk_tokens": None, "size": size})
        try:
            with contextlib.closing(Simulation(config, workload.shape)) as sim:
                yield sim
        finally:
            with contextlib.suppress(shmcache.PoolNotFound):
                shmcache.destroy(pool)

    def wait_for_the_disk():
        while sim.cache.stats().tiers[0].backlog:
            time.sleep(0.01)

    if not workload.on_disk:
        with engine(workload.pool_size) as sim:
            fill(sim, workload.cached)
            return measure(sim, workload)
    with tempfile.TemporaryDirectory() as folder:
        flags = "--disk", folder, "--disk-size", "256MiB", "--warm", "off"
        with Daemon(pool, *flags, size=workload.pool_size), engine() as sim:
            fill(sim, workload.cached, wait_for_the_disk)
        with Daemon(pool, *flags, size=workload.pool_size), engine() as sim:
            return measure(sim, workload)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("Each cell has three figures: no connector / shmcache / vLLM's offloading.\n")
    print("| workload | steps | preemptions | peak KV, in blocks | tokens computed |")
    print("|---|---|---|---|---|")
    worse = []
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder, "llama"))
        for name, workload in workloads().items():
            runs = [
                run(model, workload) for run in (without_connector, with_shmcache, with_offloading)
            ]
            cells = [
                " / ".join(f"{counts[figure]:,}" if counts else "-" for counts in runs)
                for figure in (*LIMITED, "computed_tokens")
            ]
            print(f"| {name.strip()} | {' | '.join(cells)} |", flush=True)
            worse += [f"{name}: {f}" for f in LIMITED if runs[1][f] > TOLERANCE * runs[0][f]]
    if worse:
        sys.exit(f"\nOver 10% worse than no connector in {'; '.join(worse)}.")


if __name__ == "__main__":
    main()
