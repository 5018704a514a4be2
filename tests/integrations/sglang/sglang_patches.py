"""Lets whole SGLang servers run with no GPU. Import this before SGLang.

The scheduler, the radix tree and the cache controller are SGLang's own. What is replaced is the
packages that need CUDA, pinned memory, and the kernels that copy between the device and HiCache.
SGLang's attention in torch is mended for sliding windows and MLA.
"""

import functools
import importlib.abc
import importlib.machinery
import multiprocessing
import os
import sys
from unittest import mock

import torch
import transformers  # noqa: F401  (It must learn that torchvision is absent.)

os.environ.update(SGLANG_USE_CPU_ENGINE="1", SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
os.environ.update(HF_HUB_OFFLINE="1", TORCHDYNAMO_DISABLE="1")


class _Placeholders(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Makes modules of which any name can be imported. Calling a kernel of theirs is an error."""

    ROOTS = ("sgl_kernel", "soundfile", "torchvision")
    GPU_IMAGES = "sglang.srt.multimodal.exact_gpu_image_preprocess"

    def find_spec(self, name, path=None, target=None):
        is_ours = name.partition(".")[0] in self.ROOTS or name == self.GPU_IMAGES
        if is_ours and name != "sgl_kernel.scalar_type":
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module):
        def placeholder(name):
            if name.startswith("__"):
                raise AttributeError(name)
            if module.__name__.startswith("sgl_kernel"):
                return mock.Mock(side_effect=NotImplementedError(name))
            return mock.MagicMock()

        module.__getattr__ = placeholder


def _unpinned(make, *arguments, pin_memory=False, **named):
    return make(*arguments, **named)


def _layers(host):
    """Pairs of a host buffer, by token and layer, and the device's tensors for its layers."""
    if hasattr(host, "device_kv_buffers"):
        return [(host.kv_buffer, host.device_kv_buffers)]
    return [(host.k_buffer, host.device_k_buffers), (host.v_buffer, host.device_v_buffers)]


def _to_device(host, pool, host_indices, device_indices, layer, *_, **__):
    for buffer, layers in _layers(host):
        layers[layer][device_indices] = buffer[host_indices, layer]


def _to_host(host, pool, host_indices, device_indices, *_, **__):
    for buffer, layers in _layers(host):
        buffer[host_indices] = torch.stack([layer[device_indices] for layer in layers], dim=1)


def _with_window_slots(attend):
    """SGLang's attention in torch reads a sliding window's pool at the full pool's slots."""
    from sglang.srt.layers.attention.torch_native_backend import IdSpaceKind

    def translated(backend, query, output, keys, values, slots, *rest, **named):
        if backend.use_sliding_window_kv_pool and named["sliding_window_size"]:
            ids = backend.runner_ids.ids_in(IdSpaceKind.SLIDING_WINDOW, slots.flatten().long())
            slots = ids.view(slots.shape)
        return attend(backend, query, output, keys, values, slots, *rest, **named)

    return translated


def _apply():
    sys.meta_path.insert(0, _Placeholders())
    from sglang.srt.mem_cache.pool_host import base, common, mha, mla

    base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 0
    common._cuda_host_register = common._cuda_host_unregister = lambda *_, **__: None
    mha._cuda_host_unregister = common._cuda_host_unregister
    for kind in (mha.MHATokenToKVPoolHost, mla.MLATokenToKVPoolHost):
        kind.load_to_device_per_layer, kind.backup_from_device_all_layer = _to_device, _to_host
    import sglang.srt.entrypoints.http_server  # noqa: F401
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend as Attention
    from sglang.srt.models import deepseek_v2, registry  # noqa: F401  (It imports every model.)

    for name in ("_run_sdpa_forward_extend", "_run_sdpa_forward_decode"):
        setattr(Attention, name, _with_window_slots(getattr(Attention, name)))
    # That attention always reads the cache, so it suits only the form of MLA that does too.
    absorbed = deepseek_v2.AttnForwardMethod.MLA
    deepseek_v2.DeepseekV2AttentionMLA.dispatch_attn_forward_method = lambda *_, **__: absorbed

    for name in ("arange", "empty", "ones", "tensor", "zeros"):
        setattr(torch, name, functools.partial(_unpinned, getattr(torch, name)))
    torch.Tensor.pin_memory = lambda tensor: tensor
    # A forked scheduler has these patches, and need not import SGLang again.
    multiprocessing.set_start_method = functools.partial(_fork, multiprocessing.set_start_method)


def _fork(set_start_method, *_, **__):
    set_start_method("fork", force=True)


_apply()
