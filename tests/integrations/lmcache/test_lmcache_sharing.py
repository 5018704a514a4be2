"""Which LMCache engines share KV: those with the same weights and settings, and no others."""

import datetime
import os
import time
from pathlib import Path

import pytest
import torch
from compatibility import released
from lmcache_requests import CHUNK, prompt, reused

from shmcache.integrations.lmcache import _namespace


@pytest.fixture
def restart(start, pool, monkeypatch):
    """Start an engine that finds its weights by itself, as if its process began just now."""
    monkeypatch.setattr(_namespace, "process_start", lambda: time.time_ns() + 10**8)
    return lambda model, **options: start({"weights_version": None, **options}, model_name=model)


def folder(path, content=b"weights"):
    path.mkdir(exist_ok=True)
    (path / "model.safetensors").write_bytes(content)
    return str(path)


def shares(first, second):
    tokens, kv = prompt(1, CHUNK)
    first.store(tokens, kv=kv)
    assert reused(first, tokens, kv) == CHUNK
    return reused(second, tokens, kv) == CHUNK


def test_copies_of_one_model_share_whatever_their_paths(restart, tmp_path):
    first = restart(folder(tmp_path / "a"))
    assert shares(first, restart(folder(tmp_path / "b")))
    assert not shares(first, restart(folder(tmp_path / "a", b"Weights")))


def test_weights_that_changed_after_the_process_began_are_shared_with_nobody(
    start, pool, tmp_path, caplog
):
    engines = [start({"weights_version": None}, model_name=folder(tmp_path)) for _ in range(2)]
    assert not shares(*engines)
    assert "shares KV with no other" in caplog.text


def test_unknown_weights_share_only_under_a_name_that_the_operator_gives(restart, caplog):
    assert shares(restart("s3://bucket/a", weights_id="x"), restart("s3://b/b", weights_id="x"))
    assert shares(*(restart("s3://bucket/a", weights_version="1.10") for _ in range(2)))
    assert "shares KV with no other" not in caplog.text
    assert not shares(*(restart("s3://bucket/a", weights_version=v) for v in ("1.10", "1.1")))
    assert not shares(restart("s3://bucket/a"), restart("s3://bucket/a"))
    assert "weights_id" in caplog.text


def store_with_the_release(pool_name, here, engines):
    import sys

    sys.path.insert(0, here)
    from lmcache_requests import CHUNK, configure, prompt

    from bench.integrations.lmcache_engine import running_engine

    tokens, kv = prompt(1, 3 * CHUNK)
    for model, version in engines:
        config = configure(pool_name, {"weights_version": version})
        with running_engine(config, model_name=model) as engine:
            engine.store(tokens[: 2 * CHUNK], kv=kv)


def test_what_the_release_stored_still_hits(restart, pool_name, tmp_path):
    engines = [(folder(tmp_path), None), ("a/b", 3), ("a/b", datetime.date(2026, 1, 1))]
    time.sleep(0.05)  # A process's start is known only to a hundredth of a second.
    released.call(store_with_the_release, pool_name, os.fspath(Path(__file__).parent), engines)
    tokens, kv = prompt(1, 3 * CHUNK)
    for model, version in engines:
        engine = restart(model, weights_version=version)
        assert reused(engine, tokens, kv) == 2 * CHUNK
        engine.store(tokens, mask=torch.arange(3 * CHUNK) >= 2 * CHUNK, kv=kv)
        assert reused(engine, tokens, kv) == 3 * CHUNK
        engine.clear()
        assert reused(engine, tokens, kv) == 0


def test_the_namespace_is_the_one_under_which_kv_is_stored(restart, pool, tmp_path, monkeypatch):
    monkeypatch.setattr("lmcache.__version__", "0.5.7")
    tokens, kv = prompt(1, CHUNK)
    restart(folder(tmp_path)).store(tokens, kv=kv)
    assert [space.name for space in pool.stats().namespaces if space.chunks] == [
        "lmcache/weights/825049c6d8b683d9f88d12aa"
    ]
