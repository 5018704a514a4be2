"""Lets vLLM's `OffloadingConnector` run in an engine that has no GPU.

Only the worker that copies blocks between the engine and host memory is replaced, since vLLM's
needs CUDA. What is stored, found and evicted is decided by vLLM's own code, and the file system
tier runs unchanged. The engine loads these classes through the setting `spec_module_path`.
"""

from __future__ import annotations

import torch
from vllm.v1.kv_offload.base import BlockIDsLoadStoreSpec as Blocks
from vllm.v1.kv_offload.base import CanonicalKVCaches, OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec


class CopyingWorker(OffloadingWorker):
    """Copies at once. It serves one rank and one group of layers, with one block in a chunk."""

    def __init__(self, kv_caches: CanonicalKVCaches, region: SharedOffloadRegion) -> None:
        self._region = region
        self._engine = [
            one.tensor.view(torch.int8).view(-1, one.page_size_bytes) for one in kv_caches.tensors
        ]
        self._host = [region.create_next_worker_view(pages.shape[1]) for pages in self._engine]
        self._finished: list[TransferResult] = []

    def submit_store(self, job_id: int, source: Blocks, target: Blocks) -> bool:
        for engine, host in zip(self._engine, self._host, strict=True):
            host[target.block_ids] = engine[source.block_ids]
        return self._finish(job_id)

    def submit_load(
        self, job_id: int, source: Blocks, target: Blocks, expedited: bool = False
    ) -> bool:
        for engine, host in zip(self._engine, self._host, strict=True):
            engine[target.block_ids] = host[source.block_ids]
        return self._finish(job_id)

    def _finish(self, job_id: int) -> bool:
        self._finished.append(TransferResult(job_id, success=True))
        return True

    def get_finished(self) -> list[TransferResult]:
        finished, self._finished = self._finished, []
        return finished

    def wait(self, job_ids: set[int]) -> None:
        """Every copy has ended already."""

    def shutdown(self) -> None:
        self._host.clear()
        self._region.cleanup()


class InMemory(CPUOffloadingSpec):
    def get_worker(self, kv_caches: CanonicalKVCaches) -> OffloadingWorker:
        region = SharedOffloadRegion(
            engine_id=self.config.engine_id,
            num_chunks=self.num_chunks,
            rank=0,
            kv_bytes_per_chunk=self.kv_bytes_per_chunk,
            cpu_page_size=self.cpu_page_size_per_worker,
        )
        return CopyingWorker(kv_caches, region)


class Tiered(TieringOffloadingSpec):
    get_worker = InMemory.get_worker
