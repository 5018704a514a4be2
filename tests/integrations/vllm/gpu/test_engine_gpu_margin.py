"""A worker that fills its GPU, as vLLM does by default, keeps its margin beside a very large pool.

The stand-in charges 2 MiB for each MiB that is registered, so a pool of 512 MiB is one of 512 GiB.
"""

import torch
from engines import Engine
from gpu_workers import SMALL, Oracle, check_round_trip, control
from support import MIB, eventually

import shmcache
from shmcache._device import host_range


def take_small_steps():
    host_range.LARGE_STEP, host_range.SMALL_STEP = 2 * MIB, MIB


def free_bytes(llm):
    return torch.cuda.mem_get_info()[0]


def test_worker_registers_only_what_it_can_spare_and_still_shares(llama, pool_name, monkeypatch):
    monkeypatch.setenv("CUDA_STAND_IN", "memory_mib=1536 page_table_mib=2048")
    settings = SMALL | {"gpu_memory_utilization": None, "before_start": take_small_steps}
    with (
        shmcache.create(pool_name, size=512 * MIB) as cache,
        Engine(llama, pool_name, **settings) as worker,
    ):
        check_round_trip(worker, Oracle(llama))
        eventually(lambda: any(client.device_failures for client in cache.stats().clients))
        registered = max(client.device_registered_bytes for client in cache.stats().clients)
        assert 120 * MIB <= registered <= 128 * MIB
        assert 512 * MIB <= worker.call(free_bytes) <= 1024 * MIB
        assert worker.call(control, "take_violations") == []
