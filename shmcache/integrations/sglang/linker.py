"""An SGLang external linker, which copies straight between the GPU and the pool.

A chunk is one page of one rank. SGLang answers a failed load with an error for its whole batch,
and hangs if only some of its ranks refuse one. So a lookup pins what it finds, a load reads through
those pins, and neither an eviction, a clear nor a new pool can then take the bytes away.
"""

from __future__ import annotations

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer
from sglang.srt.mem_cache.unified_cache.unified_cache_linker import (
    LayerWiseLoadCounter,
    UnifiedCacheLinker,
)

from shmcache import Pin, PinExpired
from shmcache._client.engine import EngineClient, Origin, Owner, with_purges
from shmcache._transfer.copier import Copier, open_copier
from shmcache._transfer.finite import FLOAT_DTYPES, Floats
from shmcache._transfer.pages import BlockTable, PagedKV
from shmcache._transfer.queue import CopyQueue, Task
from shmcache.integrations._common.connection import logger
from shmcache.integrations._common.options import read_options
from shmcache.integrations._common.settings import digest
from shmcache.integrations.sglang import _internals, _scheduler, _tenants
from shmcache.integrations.sglang._namespace import PARSERS, ServerNamespace

__all__ = ["ShmCacheLinker"]

_REMEMBERED_REQUESTS = 4096
_QUIESCE_SECONDS = 30.0


@dataclass
class _Hit:
    """The pinned chunks of a request's leading pages. The client keeps their pool mapped."""

    client: EngineClient
    pins: list[Pin] = field(default_factory=list)

    def release(self) -> bool:
        """Return whether what was read through the pins is good."""
        is_good = True
        for pin in self.pins:
            try:
                pin.release()
            except PinExpired:
                is_good = False
        return is_good


@dataclass
class _Save:
    task: Task | None = None
    is_stored: bool = False


class ShmCacheLinker(UnifiedCacheLinker):
    """The class to name in `linker` of the `dynamic` linker backend. SGLang creates and calls it.

    Its options are the keys `pool`, `size`, `weights_id` and `weights_version` in
    `linker_extra_config`. Any fault of the pool is a miss.

    Raises:
        ValueError: An option is unknown or invalid, or the model is neither dense nor MLA.
    """

    supported_load_modes = ("layer_wise",)

    def __init__(
        self,
        server_args: Any,
        params: Any,
        *,
        components: Any,
        extra_config: Any,
        forward_stream: Any = None,
    ) -> None:
        options = read_options(extra_config, PARSERS, where="linker_extra_config")
        self.forward_stream, self.pools = forward_stream, {PoolName.KV: None}
        self.layer_done_counter = LayerWiseLoadCounter(0)
        self._copier, self._chunk_bytes, self._page = Copier([], "none"), 0, params.page_size
        #: The hits of this round of admissions, and those that SGLang has accepted, by request.
        self._found: dict[str, _Hit] = {}
        self._queued: dict[str, tuple[_Hit, PoolTransfer]] = {}
        self._has_sampled = False
        self._asked_tiers: OrderedDict[str, None] = OrderedDict()
        self._last_load: list[Task] = []
        self._offloads: deque[_Save] = deque()
        #: These belong to the node that is being saved.
        self._parent: str | None = None
        self._owner: Owner | None = Owner()
        prefix = ""
        try:
            prefix = self._open(params, components)
        except ValueError as what:
            raise ValueError(
                f"shmcache's linker does not support {what}. Use its HiCache backend instead."
            ) from None
        except Exception as error:  # A miss is always safe.
            reason = _scheduler.explain(error)
            logger.warning("shmcache: this server runs without the pool, because %s", reason)
        self._loads, self._saves = CopyQueue("shmcache-load"), CopyQueue("shmcache-save")
        prepare = partial(self._copier.prepare, wait=False)
        self._namespace = ServerNamespace(options, lambda _: {"pages": "linker"}, prepare)
        self._namespace.kv_prefix = prefix
        if followed := self._namespace.followed:
            followed.after_admission.append(self._end_round)

    def lookup(self, rid: str, transfers: list[PoolTransfer]) -> list[int]:
        """Pin the leading pages that the pool has, and return each length that can be loaded."""
        if earlier := self._found.pop(rid, None):
            earlier.release()
        if followed := self._namespace.followed:
            followed.check(sample=not self._has_sampled)  # The request may have waited for long.
            self._has_sampled = True
        if hit := self._attempt(transfers[0].keys, partial(self._pin, rid)):
            self._found[rid] = hit
        return list(range(1, len(hit.pins) + 1)) if hit else []

    def load(self, rid: str, transfers: list[PoolTransfer]) -> bool:
        """Queue a load of pages that this request's last lookup has pinned."""
        hit, pages = self._found.get(rid), len(transfers[0].keys)
        if hit is None or len(hit.pins) < pages:
            return False
        self._queued[rid] = self._found.pop(rid), transfers[0]
        return True

    def cancel_queued_load(self, rid: str) -> bool:
        """Drop a load that has not started, and return whether there was one."""
        if queued := self._queued.pop(rid, None):
            queued[0].release()
        return queued is not None

    def start_layer_wise_loading(self) -> int:
        """Start the queued loads, and return the index on which their forward pass waits."""
        if not self._queued:
            return -1
        loads, self._queued = list(self._queued.values()), {}
        index: int = self.layer_done_counter.update_producer()
        self._last_load = [Task(partial(self._load, loads, index, self.record_transfer_ready()))]
        self._loads.submit(self._last_load[0])
        return index

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        """Return whether the loads of a forward pass that has run were good."""
        return bool(self.layer_done_counter.finish(counter_index))

    def offload(self, transfers: list[PoolTransfer], session_id: str | None = None) -> bool:
        """Queue a save. It is always accepted, so that all ranks count the same saves."""
        self._offloads.append(save := _Save())
        parent = [self._parent] if self._parent else []

        def queue(client: EngineClient, keys: list[bytes]) -> None:
            ready = self.record_transfer_ready()
            if owner := self._owner:
                epoch, origin = with_purges(*client.pool_epoch, owner.purges), Origin(owner.tenant)
                job = (save, client, epoch, origin, keys, transfers[0], ready)
                save.task = Task(partial(self._save, *job))
                self._saves.submit(save.task)

        self._attempt([*parent, *transfers[0].keys], queue)
        return True

    def num_completed_offloads(self) -> int:
        """Return how many of the oldest saves have ended."""
        ended = [save.task is None or save.task.done.is_set() for save in self._offloads]
        return [*ended, False].index(False)

    def pop_completed_offload(self) -> bool:
        """Forget the oldest save, and return whether the pool took all of it."""
        return self._offloads.popleft().is_stored

    def reset(self) -> None:
        """End all copies, because SGLang is about to reuse their pages. The pool keeps its KV."""
        saves = [save.task for save in self._offloads if save.task]
        for task in saves:
            self._saves.cancel(task)
        self._saves.wait(saves + self._last_load, _QUIESCE_SECONDS)
        self._offloads.clear()
        for rid in list(self._queued):
            self.cancel_queued_load(rid)
        self._end_round()
        self.layer_done_counter.reset()

    def close(self) -> None:
        """End all copies, and detach from the pool. What was stored stays there."""
        self.reset()
        if (followed := self._namespace.followed) and (self._end_round in followed.after_admission):
            followed.after_admission.remove(self._end_round)
        for part in (self._loads, self._saves, self._namespace, self._copier):
            part.close()

    def _open(self, params: Any, components: Any) -> str:
        """Prepare to copy the server's KV, and return what keeps this rank's keys apart."""
        _internals.check(scheduling=True)
        device, ranks = _internals.device_pool(params, components), _internals.ranks()
        _tell_parents()
        kv, dtype = PagedKV(device.layers), str(device.dtype).removeprefix("torch.")
        kv.floats = [Floats(0, kv.block_bytes, dtype)] if dtype in FLOAT_DTYPES else []
        self.pools = {PoolName.KV: device.pool}
        self.layer_done_counter = LayerWiseLoadCounter(device.layer_count)
        self._copier, self._chunk_bytes = open_copier([kv]), kv.block_bytes
        # Every tensor-parallel rank holds the same MLA latent, but its own heads of the rest.
        rank = None if device.is_mla else (ranks.tp_rank, ranks.tp_size)
        return digest([rank, dtype, [tuple(layer.shape[1:]) for layer in device.layers]])

    def _attempt(self, hashes: Sequence[str], work: Callable[..., Any]) -> Any:
        if self._copier.method == "none":
            return None
        try:
            return self._namespace.attempt(self._namespace.kv_prefix, hashes, work, None)
        except Exception as error:  # SGLang would let it end the server.
            self._namespace.connection.warn_once(type(error), f"treating this as a miss: {error!r}")
            return None

    def _pin(self, rid: str, client: EngineClient, keys: list[bytes]) -> _Hit:
        hit = _Hit(client)
        try:
            for key in keys[: client.find(keys)]:
                pin = client.pin(key)
                if len(pin.data) != self._chunk_bytes:
                    pin.release()
                    break
                hit.pins.append(pin)
        except KeyError:  # It has just been evicted.
            pass
        except BaseException:
            hit.release()
            raise
        if len(hit.pins) < len(keys) and rid not in self._asked_tiers:
            # What the tiers bring is there for this request's next lookup, or for a later request.
            self._asked_tiers[rid] = None
            if len(self._asked_tiers) > _REMEMBERED_REQUESTS:
                self._asked_tiers.popitem(last=False)
            client.prefetch(keys)
        return hit

    def _end_round(self) -> None:
        self._has_sampled = False
        while self._found:
            self._found.popitem()[1].release()

    def _load(
        self,
        loads: Sequence[tuple[_Hit, PoolTransfer]],
        index: int,
        ready: Any,
        cancelled: threading.Event,
    ) -> None:
        counter, failure = self.layer_done_counter, None
        try:
            ready.synchronize()
            for hit, transfer in loads:
                table = self._table(transfer)
                self._copier.load_pinned(hit.client, 0, hit.pins[: len(table)], table)
        except Exception as error:
            failure = error
        releases = [hit.release() for hit, _ in loads]
        if not all(releases):
            failure = failure or PinExpired("the server stalled for longer than the pin timeout")
        if failure:
            logger.error("shmcache: a load failed: %s", failure)
            counter.fail(index, failure)
            return
        for layer in range(counter.num_layers):
            counter.complete(index, layer)

    def _save(
        self,
        save: _Save,
        client: EngineClient,
        epoch: int,
        origin: Origin,
        keys: list[bytes],
        transfer: PoolTransfer,
        ready: Any,
        cancelled: threading.Event,
    ) -> None:
        if cancelled.is_set():
            return
        try:
            ready.synchronize()
            table = self._table(transfer)
            # The server holds the head itself, so a tail whose head is gone is still of use.
            if len(keys) > len(table) and keys[0] not in client:
                keys = keys[1:]
            start = len(keys) - len(table)
            result = self._copier.save(
                client, 0, keys, table, start=start, epoch=epoch, origin=origin, cancelled=cancelled
            )
        except Exception as error:  # This thread has to go on to the next save.
            self._namespace.connection.warn_once(type(error), f"a save failed: {error}")
            return
        save.is_stored = result.present == len(keys)
        if result.not_finite:
            self._namespace.connection.warn_not_finite()

    def _table(self, transfer: PoolTransfer) -> BlockTable:
        firsts = transfer.device_indices[:: self._page].cpu().numpy()
        return np.asarray(firsts // self._page, np.int64)[:, None]


@cache
def _tell_parents() -> None:
    _internals.wrap("LinkerWrapper", "_offload_node", _offload_with_parent)


def _offload_with_parent(offload: Callable[..., Any], wrapper: Any, node: Any, *rest: Any) -> Any:
    if isinstance(linker := wrapper.cache_linker, ShmCacheLinker):
        linker._owner = _tenants.of_node(wrapper.cache, node)
        try:
            linker._parent = _internals.parent_hash(wrapper, node)
        except Exception as error:  # Only the order of eviction depends on it.
            linker._parent = None
            linker._namespace.connection.warn_once("parent", _scheduler.explain(error))
    return offload(wrapper, node, *rest)
