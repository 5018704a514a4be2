"""These tests need vLLM; `make test-vllm` builds it and runs them."""

import contextlib
import logging
import os

import pytest
from engines import Engine
from tiny_models import write_model

import shmcache


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a tiny dense model."""
    return write_model(tmp_path_factory.mktemp("models") / "llama")


@pytest.fixture(scope="session")
def gemma(tmp_path_factory):
    """The folder of a tiny model in which every other layer has a sliding window."""
    return write_model(tmp_path_factory.mktemp("models") / "gemma", sliding=True)


@pytest.fixture(scope="session")
def uncached(llama):
    """The oracle: an engine with no connector and no prefix cache."""
    with Engine(llama, enable_prefix_caching=False) as engine:
        yield engine


@pytest.fixture
def caplog(caplog, monkeypatch):
    """vLLM's logger, which the connector uses, keeps its records to itself."""
    import vllm  # It sets up its logger on import.

    monkeypatch.setattr(logging.getLogger(vllm.__name__), "propagate", True)
    return caplog


@pytest.fixture
def start_engine():
    """Starts an `Engine`, and stops it after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(Engine(*args, **kwargs))


@pytest.fixture(scope="module")
def module_pool(request):
    """The name of a pool that a module's tests share."""
    name = f"test-{os.getpid()}-{request.module.__name__}"
    try:
        with shmcache.create(name, size="128MiB", min_chunk="16KiB"):
            yield name
    finally:
        with contextlib.suppress(shmcache.PoolNotFound):
            shmcache.destroy(name)


@pytest.fixture
def simulate(llama, pool_name):
    """Starts a `Simulation` on the test's pool, which the first one creates."""
    from simulation import Shape, Simulation, Worker, make_config

    def start(
        shape=None, options=None, *, model=llama, change=None, late=True, worker=Worker, **overrides
    ):
        shape = shape or Shape()
        config = make_config(
            model, pool_name, shape, {"size": "16MiB"} | (options or {}), **overrides
        )
        if change:
            change(config)
        simulation = Simulation(config, shape, late=late, worker=worker)
        return stack.enter_context(contextlib.closing(simulation))

    with contextlib.ExitStack() as stack:
        yield start
