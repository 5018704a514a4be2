"""What an integration calls to move its engine's KV, wherever that lies."""

from __future__ import annotations

import logging
import threading
from collections.abc import Sequence
from typing import Any

from shmcache import Pin
from shmcache._client.engine import NO_ORIGIN, EngineClient, Origin, Usage
from shmcache._device.budget import budget_of
from shmcache._device.driver import DeviceError
from shmcache._device.gpu import gpu_of
from shmcache._device.settings import METHOD_VARIABLE, METHODS, forced_method
from shmcache._device.stream import Stream
from shmcache._transfer.device import DeviceTransfer
from shmcache._transfer.host import HostTransfer
from shmcache._transfer.job import Chain, Control, SaveResult
from shmcache._transfer.pages import SKIP, BlockTable, PagedKV
from shmcache._transfer.selection import select_method

#: All the memory that copying takes on a GPU. One half serves loads, and the other saves.
STAGING_BYTES = 128 << 20

logger = logging.getLogger(__name__)


def open_copier(
    kvs: Sequence[PagedKV], method: str = "auto", staging_bytes: int = STAGING_BYTES
) -> Copier:
    """Choose and prove a method of copying for each KV. Nothing may use the KV meanwhile.

    `method` forces one of `METHODS` on a GPU, unless the environment forces another. If no method
    passes its self-check, the copier's `method` is "none", its `failure` says why, and every load
    and save misses.
    """
    if method != "auto" and method not in METHODS:
        raise ValueError(f"the copy method must be auto, {', '.join(METHODS)}, not {method!r}")
    if len(places := {kv.device for kv in kvs}) > 1:
        raise ValueError(f"the KV must be on one device, not on {sorted(map(str, places))}")
    if not kvs or kvs[0].device.type == "cpu":
        return Copier([HostTransfer(kv) for kv in kvs], "host")
    if (forced := forced_method()) and method not in ("auto", forced):
        logger.warning("shmcache: $%s overrides the copy method '%s'", METHOD_VARIABLE, method)
    gpu, method = gpu_of(kvs[0].device), forced or method
    streams: list[Stream] = []
    try:
        streams += (Stream(gpu, staging_bytes // 32 * 16) for _ in ("load", "save"))
        transfers = [
            DeviceTransfer(kv, select_method(kv, method, *streams), *streams) for kv in kvs
        ]
        budget_of(gpu)  # The allowance is fixed now, while the engine holds all its memory.
    except DeviceError as error:
        logger.warning("shmcache: this process runs uncached, as it cannot copy KV: %s", error)
        for stream in streams:
            stream.close()
        return Copier([], "none", failure=str(error))
    simplest = max((transfer.method.name for transfer in transfers), key=METHODS.index)
    if simplest == "batch":  # A method that failed may have allocated the buffer.
        for stream in streams:
            stream.free_staging()
    return Copier(transfers, simplest, streams)


class Copier:
    """Loads and saves for some KVs, which are named by their positions in `open_copier`'s list.

    One load and one save may run at once, on two threads. A call returns or raises only when
    nothing touches the KV any more. Setting `cancelled` ends it after the batches under way.
    """

    def __init__(
        self,
        transfers: Sequence[HostTransfer | DeviceTransfer],
        method: str,
        streams: Sequence[Stream] = (),
        failure: str = "",
    ) -> None:
        self._transfers, self._streams = transfers, streams
        #: "host", "none", or the simplest of the `METHODS` in use.
        self.method = method
        self.failure = failure

    def prepare(self, cache: EngineClient, *, wait: bool) -> None:
        """Show the method in `stats`, and register the pool's memory with the GPU.

        With `wait` that is done now, at full speed. Otherwise it is paced, in the background.
        """
        if not self._streams:
            cache.report_copy_method(self.method)
            return
        with cache.registered(self._streams[0].gpu, self.method, wait=wait):
            pass

    def record_event(self) -> Any:
        """Call this on the engine's thread, and give the result to a load or save as `after`."""
        return self._streams[0].gpu.record_event() if self._streams else None

    def load(
        self,
        cache: EngineClient,
        index: int,
        keys: Sequence[bytes],
        table: BlockTable,
        *,
        after: Any = None,
        cancelled: threading.Event | None = None,
    ) -> int:
        """Load `keys[i]` into the blocks in row `i`. Returns how many leading keys were loaded.

        The blocks of the other rows may then hold anything.
        """
        if not self._transfers:
            return 0
        transfer = self._transfers[index]
        transfer.kv.check(table, lowest=SKIP)
        if len(keys) != len(table):
            raise ValueError(f"there are {len(keys)} keys but {len(table)} rows of blocks")
        return transfer.load(cache, keys, table, Control(after, cancelled))

    def load_pinned(
        self,
        cache: EngineClient,
        index: int,
        pins: Sequence[Pin],
        table: BlockTable,
        *,
        after: Any = None,
    ) -> None:
        """Like `load`, from chunks that the caller has pinned, and which may have lost their keys.

        The blocks are good only if each pin's release then succeeds.
        """
        transfer = self._transfers[index]
        transfer.kv.check(table, lowest=0)
        if [len(pin.data) for pin in pins] != [table.shape[1] * transfer.kv.block_bytes] * len(
            table
        ):
            raise ValueError(f"{len(pins)} chunks do not fit {table.shape} blocks")
        transfer.load_pinned(cache, [pin._address for pin in pins], table, Control(after))

    def save(
        self,
        cache: EngineClient,
        index: int,
        keys: Sequence[bytes],
        table: BlockTable,
        *,
        start: int = 0,
        epoch: int | None = None,
        usage: Usage = Usage.PLAIN,
        origin: Origin = NO_ORIGIN,
        chained: bool = True,
        after: Any = None,
        cancelled: threading.Event | None = None,
    ) -> SaveResult:
        """Like `Cache.put_prefix`, with the blocks in row `i` as the value of `keys[start + i]`.

        Unless they are `chained`, the chunks get no parents, and the keys before `start` count as
        present.
        """
        if not self._transfers:
            return SaveResult(0, 0)
        transfer = self._transfers[index]
        transfer.kv.check(table, lowest=0)
        if not 0 <= start <= len(keys) - len(table):
            raise ValueError(f"{len(table)} rows from position {start} do not fit {len(keys)} keys")
        epoch, control = cache.epoch if epoch is None else epoch, Control(after, cancelled)
        if chained:
            counts, copied, not_finite = transfer.save(
                cache, [Chain(keys, start, table, epoch, usage, origin)], control
            )
            return SaveResult(counts[0], copied, not_finite)
        roots = [
            Chain([keys[start + i]], 0, row[None], epoch, usage, origin)
            for i, row in enumerate(table)
        ]
        counts, copied, not_finite = (
            transfer.save(cache, roots, control) if roots else ([], 0, False)
        )
        return SaveResult(start + [*counts, 0].index(0), copied, not_finite)

    def close(self) -> None:
        """Let go of the KV and the staging buffer. No load or save may be under way."""
        streams, self._streams, self._transfers = self._streams, (), ()
        for stream in streams:
            stream.close()
