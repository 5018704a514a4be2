"""LMCache's configuration from the manual, and requests whose KV can be checked."""

import torch
import yaml
from pages import code_blocks

from bench.integrations.lmcache_engine import module

CHUNK = 256
CHUNK_BYTES = 2 * 4 * CHUNK * 128 * 2


def configure(pool, options=None, **settings):
    manual = yaml.safe_load(code_blocks("engines/lmcache.md", "yaml")[0])
    options = {"pool": pool, "weights_version": "1", **(options or {})}
    manual["extra_config"] |= {f"shmcache.{name}": value for name, value in options.items()}
    small = {"max_local_cpu_size": 16 / 1024}
    return module("config").LMCacheEngineConfig.from_defaults(**{**manual, **small, **settings})


def prompt(seed, length):
    """Tokens, and KV that only these tokens have."""
    random = torch.Generator().manual_seed(seed)
    tokens = torch.randint(50_000, (length,), generator=random).tolist()
    return tokens, torch.randn((2, 4, length, 128), generator=random).bfloat16()


def reused(engine, tokens, kv, **request):
    """Load as vLLM's adapter does, check the bytes, and return how many tokens came."""
    engine.lookup(tokens, lookup_id="request", pin=True, **request)
    target = torch.zeros_like(kv)
    count = int(engine.retrieve(tokens, kv=target, req_id="request", **request).sum())
    engine.lookup_unpin("request")
    assert torch.equal(target[:, :, :count], kv[:, :, :count])
    return count


def backend_of(engine):
    return engine.storage_manager.storage_backends["shmcache"]


def staging_in_use(engine):
    allocator = engine.storage_manager.local_cpu_backend.memory_allocator
    return allocator.pin_allocator.total_allocated_size
