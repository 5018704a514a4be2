"""Faults for whole servers. Each function runs in a server before its scheduler is forked."""

import os
import pkgutil
from pathlib import Path

import tomllib
import torch

import shmcache


def _wrap(owner, method, before):
    original = getattr(owner, method)

    def wrapped(self, *arguments, **named):
        before(self)
        return original(self, *arguments, **named)

    setattr(owner, method, wrapped)


def _take_order(file, step):
    """The order that the test has left for this step, once only."""
    path = Path(f"{file}.{step}")
    if not path.exists():
        return None
    order = path.read_text()
    path.unlink()
    return order


def harm_the_pool(order):
    name = os.environ["SHMCACHE_POOL"]
    if order == "replace":
        shmcache.destroy(name)
        shmcache.create(name, size="32MiB", min_chunk="16KiB").close()
    elif order == "evict":
        with shmcache.attach(name, namespace="crowd") as cache:
            for number in range(2048):
                cache.put(key := f"{os.urandom(8)}{number}", b"\x7f" * (128 << 10))
                cache.get(key)
    elif order == "purge":
        with shmcache.attach(name) as cache:
            cache.clear_tenant("purged")
    elif order == "clear":
        with shmcache.attach(name) as cache:
            spaces = [space.name for space in cache.stats().namespaces]
        for space in spaces:
            with shmcache.attach(name, namespace=space) as cache:
                cache.clear()


def obey(file):
    """Carry out what the test writes to `file.STEP`, when the scheduler comes to that step."""
    from sglang.srt.managers.scheduler import Scheduler

    from shmcache.integrations.sglang.linker import ShmCacheLinker

    for step in ("lookup", "load", "start_layer_wise_loading", "finish_layer_wise_loading"):
        _wrap(ShmCacheLinker, step, lambda _, step=step: harm_the_pool(_take_order(file, step)))
    _wrap(ShmCacheLinker, "_save", lambda _: harm_the_pool(_take_order(file, "save")))

    def write(scheduler, step):
        if factor := _take_order(file, step):
            model = scheduler.tp_worker.model_runner.model
            model.model.layers[0].self_attn.qkv_proj.weight.data.mul_(float(factor))

    def on_step(scheduler):
        harm_the_pool(_take_order(file, "step"))
        write(scheduler, "write_in_step")

    def on_request(scheduler):
        model = scheduler.tp_worker.model_runner.model
        write(scheduler, "write")
        if factor := _take_order(file, "write_derived"):
            model.model.layers[0].self_attn.w_kc.mul_(float(factor))
        if token := _take_order(file, "nan"):

            def spoil(module, inputs, output):
                output[0][int(token), -1] = torch.nan
                hook.remove()

            hook = model.model.layers[1].self_attn.qkv_proj.register_forward_hook(spoil)

    _wrap(Scheduler, "handle_generate_request", on_request)
    _wrap(Scheduler, "run_batch", on_step)


def lose_a_method():
    """Stand for a new version of SGLang, which has moved something that we use."""
    from sglang.srt.distributed import communication_op

    del communication_op.control_request_all_gather_object


def load_the_plugin():
    """Do what SGLang does for the entry point, which only an installed package has."""
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    pkgutil.resolve_name(project["entry-points"]["sglang.srt.plugins"]["shmcache"])()


def decode_alone(file):
    """Like `obey`, for a decode instance. A request that names loopback needs no prefill."""
    from sglang.srt.disaggregation import utils

    utils.FAKE_BOOTSTRAP_HOST = "127.0.0.1"
    load_the_plugin()
    obey(file)
