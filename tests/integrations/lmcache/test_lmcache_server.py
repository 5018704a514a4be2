"""The L2 adapter inside the real `lmcache server`, started with the command in the manual."""

import inspect
import itertools
import json
import select
import shlex
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
import torch
import zmq
from disk_pool import pool_on_disk
from lmcache.v1.distributed.api import MemoryLayoutDesc, ObjectKey
from lmcache.v1.memory_management import MemoryObjMetadata, TensorMemoryObj
from lmcache.v1.multiprocess import custom_types
from lmcache.v1.multiprocess.transfer_context.shm import EngineDrivenContextShm
from lmcache.v1.multiprocess.transport.factory import RequestClientFactory
from pages import code_blocks
from support import eventually

import shmcache
from bench.client import network
from shmcache.integrations.lmcache.server import ShmCacheL2Adapter

CHUNK, WIDTH, PATIENCE = 256, 512, 240


class Engine:
    """Does what an engine's connector does in the server's shared-memory mode."""

    def __init__(self, port, context, model):
        self.server = RequestClientFactory.create(f"tcp://127.0.0.1:{port}", context=context)
        self.model, self.requests = model, itertools.count()
        layout = custom_types.RegisterEngineDrivenContextPayload(
            1, model, 1, 1, 1, WIDTH, "uint8", use_mla=True
        )
        memory = self.server.register_kv_cache_engine_driven_context(layout).result(PATIENCE)
        self.memory = EngineDrivenContextShm(
            None, self.server, PATIENCE, memory.shm_name, memory.pool_size
        )

    def request(self, chunks, salt=""):
        tokens = list(range(chunks * CHUNK))
        return custom_types.IPCCacheServerKey.from_token_ids(
            self.model, 1, 0, tokens, 0, len(tokens), str(next(self.requests)), cache_salt=salt
        )

    def store(self, chunks):
        request = self.request(chunks)
        buffers, positions = self.memory.prepare_store(request, 1)
        for buffer, position in zip(buffers, positions, strict=True):
            buffer.fill_(position + 1)
        assert self.memory.commit_store(request, 1, buffers)

    def look_up(self, request):
        self.server.lookup(request.no_worker_id_version(), 1).result(PATIENCE)
        return self.server.wait_prefetch_status(request.request_id, PATIENCE).result(PATIENCE)

    def load(self, chunks):
        """Return the value that fills each chunk."""
        request = self.request(chunks)
        assert self.look_up(request) == chunks
        # LMCache 0.5.7 added the last argument.
        count = len(inspect.signature(self.memory.prepare_retrieve).parameters)
        buffers = self.memory.prepare_retrieve(*(request, 1, chunks)[:count])
        values = [buffer.unique().item() for buffer in buffers]
        self.memory.commit_retrieve(request, 1)
        return values


@contextmanager
def running_server(pool_name, log):
    words = shlex.split(code_blocks("engines/lmcache.md", "sh")[0].replace("\\\n", ""))
    adapter = json.loads(words[words.index("--l2-adapter") + 1])
    adapter["adapter_params"]["pool"] = pool_name
    port, memory = network.free_port(), f"{pool_name}-{log.name}"
    command = [sys.executable, "-c", "from lmcache.cli.main import main; main()"]
    command += [*words[1 : words.index("--l2-adapter")], "--l2-adapter", json.dumps(adapter)]
    command += ["--l1-size-gb", "0.0625", "--no-l1-use-lazy", "--disable-observability"]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    command += ["--http-host", "127.0.0.1", "--http-port", str(network.free_port())]
    command += ["--supported-transfer-mode", "engine_driven", "--shm-name", memory]
    context = zmq.Context()
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            eventually(lambda: server.poll() is not None or listens(port), PATIENCE)
            assert server.poll() is None, log.read_text()
            yield Engine(port, context, "example/model")
        finally:
            server.kill()
            server.wait()
            for left in Path("/dev/shm").glob(f"*{memory}"):
                left.unlink()


def listens(port):
    time.sleep(0.2)
    return f"0100007F:{port:04X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text()


def test_a_new_server_loads_what_the_last_one_stored(pool, pool_name, tmp_path):
    with running_server(pool_name, tmp_path / "first") as engine:
        assert engine.look_up(engine.request(5)) == 0
        engine.store(5)
        eventually(lambda: pool.stats().chunks == 5, PATIENCE)
    with running_server(pool_name, tmp_path / "second") as engine:
        assert engine.look_up(engine.request(5, salt="tenant")) == 0
        assert engine.load(3) == [1, 2, 3]
        assert engine.look_up(engine.request(8)) == 5
        assert engine.load(5) == [1, 2, 3, 4, 5]


# The rest call the adapter as the server's controllers do.


def key(number, **fields):
    return ObjectKey(**{"chunk_hash": bytes([number]), "model_name": "a", "kv_rank": 0} | fields)


def memory(value=0, dtype=torch.bfloat16):
    data = torch.full((4096,), value, dtype=torch.uint8)
    shape = torch.Size([4096 // dtype.itemsize])
    return TensorMemoryObj(data, MemoryObjMetadata(shape, dtype, 0, len(data), 1), None)


def wait(event_fd, query):
    assert select.select([event_fd], [], [], PATIENCE)[0]
    return eventually(lambda: [result] if (result := query()) not in (None, {}) else None)[0]


def store(adapter, keys):
    task = adapter.submit_store_task(keys, [memory(key.chunk_hash[0] + 1) for key in keys])
    return wait(adapter.get_store_event_fd(), adapter.pop_completed_store_tasks)[task]


def look_up(adapter, keys, dtype=torch.bfloat16):
    layout = MemoryLayoutDesc([memory(dtype=dtype).meta.shape], [dtype])
    task = adapter.submit_lookup_and_lock_task(keys, {0: layout, 1: layout})
    found = wait(
        adapter.get_lookup_and_lock_event_fd(), lambda: adapter.query_lookup_and_lock_result(task)
    )
    return [found.test(index) for index in range(len(keys))]


def load(adapter, keys):
    objects = [memory() for _ in keys]
    task = adapter.submit_load_task(keys, objects)
    loaded = wait(adapter.get_load_event_fd(), lambda: adapter.query_load_result(task))
    return [o.raw_data.unique().item() if loaded.test(i) else None for i, o in enumerate(objects)]


def adapter_for(pool_name, **params):
    return closing(ShmCacheL2Adapter({"pool": pool_name, "weights_version": "1", **params}))


def test_chunks_after_a_gap_are_found_and_leased_until_they_are_unlocked(pool, pool_name):
    keys = [key(number) for number in range(4)]
    with adapter_for(pool_name, lease=30) as adapter:
        assert store(adapter, keys).bytes_transferred() == 4 * 4096
        adapter.delete([keys[1]])
        assert look_up(adapter, keys) == [True, False, True, True]
        assert pool.stats().bytes.pinned >= 3 * 4096
        assert load(adapter, keys) == [1, None, 3, 4]
        adapter.submit_unlock(keys)
        assert pool.stats().bytes.pinned == 0


def test_a_purged_tenant_is_stored_again_only_after_its_next_request(pool, pool_name):
    mine, other = ([key(0, cache_salt=salt)] for salt in "ab")
    with adapter_for(pool_name) as adapter:
        assert look_up(adapter, mine + other) == [False, False]
        store(adapter, mine + other)
        pool.clear_tenant("a")
        store(adapter, mine)
        assert look_up(adapter, mine + other) == [False, True]
        store(adapter, mine)
        assert look_up(adapter, mine) == [True]


def test_another_model_rank_group_salt_or_dtype_is_a_miss(pool, pool_name):
    others = [{"model_name": "b"}, {"kv_rank": 1}, {"object_group_id": 1}, {"cache_salt": "x"}]
    with adapter_for(pool_name) as adapter:
        store(adapter, [key(0)])
        assert look_up(adapter, [key(0, **other) for other in (*others, {})]) == [0, 0, 0, 0, 1]
        assert look_up(adapter, [key(0)], torch.float16) == [False]


@pytest.mark.parametrize(
    ("first", "second", "model", "shared"),
    [
        ({}, {}, "a", True),
        ({}, {"weights_version": "2"}, "a", False),
        ({"weights_version": None}, {"weights_version": None}, "a", False),
        ({"weights_id": {"a": "x"}}, {"weights_id": {"b": "x"}}, "b", True),
        ({"weights_id": {"a": "x"}}, {"weights_id": {"a": "y"}}, "a", False),
    ],
)
def test_servers_share_only_weights_that_the_operator_names_alike(
    pool, pool_name, first, second, model, shared
):
    with adapter_for(pool_name, **first) as writer, adapter_for(pool_name, **second) as reader:
        store(writer, [key(0)])
        assert load(writer, [key(0)]) == [1]
        assert load(reader, [key(0, model_name=model)]) == [1 if shared else None]


def test_every_task_ends_without_a_pool_or_with_a_bad_object(pool_name):
    with adapter_for(pool_name) as adapter:
        assert not store(adapter, [key(0)]).is_successful()
        assert (look_up(adapter, [key(0)]), load(adapter, [key(0)])) == ([False], [None])
        with shmcache.create(pool_name, size="16MiB"):
            eventually(lambda: store(adapter, [key(0)]).is_successful())
            task = adapter.submit_load_task([key(0)], [None])
            loaded = wait(adapter.get_load_event_fd(), lambda: adapter.query_load_result(task))
            assert not loaded.test(0)


def test_a_new_pool_gets_the_objects_from_the_disk_tier(pool_name, tmp_path):
    keys = [key(number) for number in range(3)]
    with pool_on_disk(pool_name, tmp_path), adapter_for(pool_name) as adapter:
        look_up(adapter, keys)
        store(adapter, keys)
    with pool_on_disk(pool_name, tmp_path), adapter_for(pool_name) as adapter:
        eventually(lambda: all(look_up(adapter, keys)), 60)
        assert load(adapter, keys) == [1, 2, 3]


@pytest.mark.parametrize(
    ("params", "message"),
    [({"pol": "x"}, "Did you mean 'pool'"), ({"weights_id": "x"}, "a name for each model")],
)
def test_a_bad_parameter_is_refused_by_name(params, message):
    with pytest.raises(ValueError, match=message):
        ShmCacheL2Adapter(params)
