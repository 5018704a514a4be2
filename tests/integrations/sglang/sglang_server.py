"""The part of an SGLang server from its device pool to its storage backend, on the CPU.

All of it is SGLang's own code but for three things: host memory is not registered with CUDA,
10 GiB of it need not be left free, and torchvision, which its model configurations import, is
an empty stand-in.
"""

import sys
import threading
from argparse import ArgumentParser
from array import array
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import transformers  # noqa: F401  (It must learn that torchvision is absent.)
from whole_servers import manual_flags

for name in ("torchvision", "torchvision.transforms", "torchvision.transforms.functional"):
    sys.modules.setdefault(name, mock.MagicMock())

from sglang.srt.mem_cache import memory_pool  # noqa: E402
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator  # noqa: E402
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle  # noqa: E402
from sglang.srt.mem_cache.device_pool_info import (  # noqa: E402
    IndexKeyBufferInfo,
    IndexKeyLayout,
    MambaStateBufferInfo,
)
from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler as assembler  # noqa: E402
from sglang.srt.mem_cache.pool_host import base as host_base  # noqa: E402
from sglang.srt.mem_cache.pool_host.dsa import DSAIndexerPoolHost  # noqa: E402
from sglang.srt.mem_cache.utils import get_storage_hash_str  # noqa: E402
from sglang.srt.runtime_context import get_context, get_parallel  # noqa: E402
from sglang.srt.server_args import ServerArgs  # noqa: E402

PAGE = 16
DEVICE_TOKENS = 2048
Controller = assembler.HybridCacheController


def manual_arguments():
    """The launch command in the manual, read by SGLang's own parser."""
    parser = ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return parser.parse_args(["--model-path", "example/model", *manual_flags("hicache")])


MANUAL = manual_arguments()


def device_pool(mla, dtype, heads, page):
    common = {"layer_num": 3, "device": "cpu", "enable_memory_saver": False}
    if mla:
        return memory_pool.MLATokenToKVPool(DEVICE_TOKENS, page, dtype, 512, 64, **common)
    return memory_pool.MHATokenToKVPool(DEVICE_TOKENS, page, dtype, heads, 256 // heads, **common)


def mamba_host_pool(side_state=False, layout="page_first"):
    state = MambaStateBufferInfo(
        temporal=torch.zeros(2, 9, 4, 8),
        conv=(torch.zeros(2, 9, 6, 4),),
        extra_checkpoint_buffers=(torch.zeros(9, 5, dtype=torch.int64),) if side_state else (),
    )
    return assembler.MambaPoolHost(state, 2.0, 0, device_capacity=8, layout=layout)


def indexer_host_pool(layout, page):
    key_layout = IndexKeyLayout.PAGED_FP8_KEYS_WITH_SCALES
    buffers = tuple(torch.zeros(16, page * 132, dtype=torch.uint8) for _ in range(3))
    return DSAIndexerPoolHost(
        IndexKeyBufferInfo(
            page_size=page, buffers=buffers, compress_ratio=1, key_layout=key_layout
        ),
        layer_mapping={layer: layer for layer in range(3)},
        target_device_layer_num=3,
        num_host_pages=32,
        transfer_page_size=page,
        layout=layout,
        buffer_device="cpu",
        dtype=torch.uint8,
    )


@contextmanager
def running_server(
    pool,
    *,
    mla=False,
    dtype=torch.bfloat16,
    heads=2,
    page=PAGE,
    layout=MANUAL.hicache_mem_layout,
    tp=(0, 1),
    pp=(0, 1),
    sidecars=(),
    side_state=False,
    version="1",
    extra=None,
    **arguments,
):
    """SGLang keeps its arguments in a global, so leave one server before using the next."""
    parse = Controller.parse_storage_backend_extra_config
    extra_config, *_, pass_prefix_keys = parse(MANUAL.hicache_storage_backend_extra_config)
    assert pass_prefix_keys
    extra_config |= {"shmcache.pool": pool, "shmcache.weights_version": version, **(extra or {})}
    arguments = {
        "model_path": "example/model",
        "served_model_name": "served-name",
        "device": "cpu",
        "hicache_ratio": 2.0,
        "hicache_mem_layout": layout,
        "tp_size": tp[1],
        "pp_size": pp[1],
        **arguments,
    }
    with ExitStack() as stack:
        stack.enter_context(get_context().override_server_args(**arguments))
        stack.enter_context(get_parallel().override(tp_rank=tp[0], pp_rank=pp[0], attn_dcp_rank=0))
        stack.enter_context(mock.patch("sglang.srt.mem_cache.pool_host.common._cuda_host_register"))
        stack.enter_context(mock.patch.object(host_base, "HICACHE_HOST_MEMORY_RESERVE_BYTES", 0))

        device = device_pool(mla, dtype, heads, page)
        hosts = {"kv": assembler.build_kv_host_pool(kv_pool=device, page_size=page)}
        for name in sidecars:
            if name == "mamba":
                hosts[name] = mamba_host_pool(side_state)
            elif name == "indexer":
                hosts[name] = indexer_host_pool(layout, page)
            else:
                window = device_pool(False, dtype, heads, page)
                hosts[name] = assembler.build_kv_host_pool(kv_pool=window, page_size=page)
        for host in hosts.values():
            host.pin_memory = False
        entries = [
            assembler.build_pool_entry(
                name=name,
                host_pool=host,
                device_pool=device,
                layer_mapping={layer: layer for layer in range(3)},
                transfer_layer_id_max=3,
                is_anchor=name == "kv",
            )
            for name, host in hosts.items()
        ]
        controller = Controller(
            PagedTokenToKVPoolAllocator(DEVICE_TOKENS, page, dtype, "cpu", device, False),
            assembler.HostPoolGroup(entries),
            page,
            None,
            threading.Event(),
            io_backend="direct",
            storage_backend=MANUAL.hicache_storage_backend,
            model_name=arguments["served_model_name"],
            storage_backend_extra_config=extra_config,
        )
        stack.callback(controller.detach_storage_backend)
        yield Server(controller, hosts)


def prompt(pages, first=0):
    return list(range(first, first + pages * PAGE))


def same(left, right):
    return len(left) == len(right) and all(map(torch.equal, left, right))


def save(server, pages, seed=1):
    indices = server.write(pages, seed)
    tokens = list(range(pages * server.controller.page_size))
    assert server.back_up(tokens, indices) == len(tokens)
    return server.read(indices)


class Server:
    """Does the scheduler's part: it hands work to the controller's threads and waits."""

    def __init__(self, controller, hosts):
        self.controller, self.hosts = controller, hosts
        self.storage = controller.storage_backend

    def hashes(self, tokens):
        return get_storage_hash_str(array("q", tokens), None, page_size=self.controller.page_size)

    def scattered(self, pages, seed, name="kv"):
        """The host indices of some pages, in no order."""
        host = self.hosts[name]
        random = torch.Generator().manual_seed(seed)
        chosen = torch.randperm(host.size // host.page_size, generator=random)[:pages]
        return (chosen[:, None] * host.page_size + torch.arange(host.page_size)).flatten()

    def read(self, indices, name="kv"):
        host = self.hosts[name]
        pages = [host.get_data_page(int(index)) for index in indices[:: host.page_size]]
        return [page.contiguous().view(torch.uint8).clone() for page in pages]

    def write(self, pages, seed, name="kv"):
        """Fill some pages with bytes that depend on `seed` alone; return their indices."""
        host, indices = self.hosts[name], self.scattered(pages, seed, name)
        random = torch.Generator().manual_seed(seed)
        for index in indices[:: host.page_size]:
            page = host.get_dummy_flat_data_page()
            page.view(torch.uint8).random_(0, 120, generator=random)  # These are finite.
            host.set_from_flat_data_page(int(index), page)
        return indices

    def back_up(self, tokens, indices, first_page=0, transfers=None):
        """Returns how many tokens SGLang counts as stored."""
        hashes = self.hashes(tokens)
        before, own = hashes[:first_page], hashes[first_page:]
        self.controller.write_storage(indices, tokens, own, before, transfers)
        return self.controller.ack_backup_queue.get(timeout=60).completed_tokens

    def prefetch(self, tokens, transfers=None):
        """Returns the bytes of each KV page that came."""
        request = CacheRequestHandle("request", 0)
        self.controller.prefetch(request, array("q", tokens), None, [], transfers)
        operation = self.controller.prefetch_hit_queue.get(timeout=60)
        if not operation.hash_value:
            return []
        operation.host_indices = self.scattered(len(operation.hash_value), seed=999)
        self.controller.prefetch_buffer.put(operation)
        done = 0
        while not (ack := self.controller.ack_prefetch_queue.get(timeout=60)).completed_req:
            done = max(done, ack.completed_tokens or 0)
        return self.read(operation.host_indices[:done])
