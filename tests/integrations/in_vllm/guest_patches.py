"""What LMCache and AIBrix need of a GPU, for real vLLM engines that have none."""

import sys
from types import SimpleNamespace
from unittest import mock

import torch


class PagedHostConnector:
    """LMCache's GPU connector, which here moves whole blocks of vLLM's KV in host memory."""

    def batched_from_gpu(self, objs, starts, ends, **request):
        for stored, layer, blocks in self._parts(objs, starts, ends, **request):
            stored.copy_(layer[blocks].flatten())

    def batched_to_gpu(self, objs, starts, ends, **request):
        for stored, layer, blocks in self._parts(objs, starts, ends, **request):
            layer[blocks] = stored.view(len(blocks), *layer.shape[1:])

    @staticmethod
    def _parts(objs, starts, ends, kvcaches, slot_mapping, **_):
        from engines import BLOCK

        for memory, start, end in zip(objs, starts, ends, strict=True):
            layers = memory.tensor.view(len(kvcaches), -1)
            for stored, layer in zip(layers, kvcaches, strict=True):
                yield stored, layer, slot_mapping[start:end:BLOCK] // BLOCK


def for_lmcache():
    from llvmlite.binding import ffi
    from lmcache.inprocess.v1 import gpu_connector

    ffi.lib._fntab["__dict__"] = {}  # vLLM's CPU worker calls `vars` on every module's attributes.
    gpu_connector.CreateGPUConnector = lambda *_, **__: PagedHostConnector()


class AIBrixWorker:
    """AIBrix's own worker needs CUDA. This has its real manager, and stores zeros for a prompt."""

    def __init__(self, config):
        import aibrix_kvcache as kvcache
        from aibrix_kvcache import cache_manager

        cache_manager.TESTING_DISABLE_PIN_MEMORY = True
        tensors = kvcache.KVCacheTensorSpec([0], [0], 64)
        block = kvcache.KVCacheBlockSpec(
            32, torch.float32, kvcache.KVCacheBlockLayout.LCND, tensors
        )
        settings = kvcache.KVCacheConfig(block, kvcache.ModelSpec(1024))
        self.cache, self.hits = kvcache.BaseKVCacheManager(settings), []

    def register_kv_caches(self, kv_caches):
        pass

    def start_load_kv_before_update(self, metadata):
        return {}

    def wait_for_save(self, metadata):
        from aibrix_kvcache import TokenListView

        for request in metadata.requests.values():
            tokens = request.seq_token_ids[1]
            query = TokenListView(tokens[: len(tokens) // 32 * 32])
            self.hits.append(self.cache.exists(None, query).get(default=0))
            handle = self.cache.allocate_for(None, query).get()
            for tensor in handle.to_tensors():
                tensor.zero_()
            self.cache.put(None, query, handle)


def for_aibrix(model):
    from shmcache.integrations import aibrix

    backends = SimpleNamespace(FlashInferBackend=mock.Mock(), FlashAttentionBackend=mock.Mock())
    absent = {"vllm.v1.attention.backends.flashinfer": backends}
    absent["vllm.v1.attention.backends.flash_attn"] = backends
    sys.modules.update(absent)
    from aibrix_kvcache.integration.vllm.kv_connector import aibrix_offloading_connector_type1

    for name in absent:
        del sys.modules[name]
    aibrix_offloading_connector_type1.AIBrixOffloadingConnector.WORKER_CLASS = AIBrixWorker
    aibrix.register(model)


def aibrix_hits(llm):
    """The hit of each request that AIBrix was told of since the last call."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    worker = get_kv_transfer_group().connector_worker
    hits, worker.hits = worker.hits, []
    return hits


def write_weights(llm):
    def write(model):
        for weight in model.parameters():
            weight.data.mul_(1.5)

    llm.apply_model(write)


def embed(llm, tokens, salt):
    """Return how many tokens of a pooling request were not computed."""
    prompt = {"prompt_token_ids": tokens} | ({"cache_salt": salt} if salt else {})
    return llm.encode([prompt], pooling_task="embed", use_tqdm=False)[0].num_cached_tokens
