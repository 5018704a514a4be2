"""Zero-copy access to one chunk: a pin to read it, a reservation to write it."""

from __future__ import annotations

import threading
import weakref
from types import TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from shmcache._pool.mapping import Pool
from shmcache._pool.native import OK, error_for, ffi, lib
from shmcache._pool.tensor_meta import read_label
from shmcache.errors import PinExpired, ShmCacheError

if TYPE_CHECKING:
    import torch

_release = lib.shmc_release


class Pin:
    """A chunk held in place for reading. What was read is proven good when `release` returns."""

    __slots__ = ("_client", "_hold", "_pool", "data")

    _client: Any
    _hold: Any
    _pool: Pool
    data: memoryview

    @property
    def dtype(self) -> str | None:
        """The name of the dtype that was stored, or None for plain bytes."""
        return read_label(self._label, len(self.data))[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return read_label(self._label, len(self.data))[1]

    @property
    def _label(self) -> bytes:
        return bytes(ffi.buffer(self._hold.label))

    @property
    def _address(self) -> int:
        return self._pool.address + int(self._hold.offset)

    def numpy(self) -> npt.NDArray[Any]:
        """The chunk as a read-only array."""
        try:
            dtype = np.dtype(self.dtype or "uint8")
        except TypeError:
            raise TypeError(f"NumPy has no {self.dtype}; use .tensor() or .data") from None
        return np.frombuffer(self.data, dtype).reshape(self.shape)

    def tensor(self) -> torch.Tensor:
        """The chunk as a CPU tensor. It must not be written to, which torch cannot enforce."""
        import torch

        dtype = getattr(torch, self.dtype or "uint8", None)
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"torch has no dtype {self.dtype}; use .numpy() or .data")
        if not self._hold.nbytes:
            return torch.empty(self.shape, dtype=dtype)
        # torch warns about a read-only buffer.
        start = self._hold.offset
        writable = self._pool.writable[start : start + self._hold.nbytes]
        return torch.frombuffer(writable, dtype=dtype).reshape(self.shape)

    def renew(self) -> None:
        """Start the pin's timeout again. Raises `PinExpired` if the chunk was recycled."""
        status = lib.shmc_renew(self._client, self._hold) if self._client else lib.SHMC_CLOSED
        if status == lib.SHMC_CLOSED:
            raise ShmCacheError("this pin was released; pin the key again")
        if status:
            raise _failure(status)

    def release(self) -> None:
        """Let go. Raises `PinExpired` if the chunk was recycled. A second call does nothing."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Pin:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        client = self._client
        if client is not None:
            # A closed Cache gives up its slot when its last pin has let go of it.
            self._client = None
            if status := _release(client, self._hold):
                raise _failure(status)


def _failure(status: int) -> ShmCacheError:
    if status != lib.SHMC_EXPIRED:
        return error_for(status)
    return PinExpired(
        "the pin timed out and its chunk was recycled, so discard what was read; "
        "to hold a chunk for longer, call renew()"
    )


class Reservation:
    """Room for one chunk, to be filled in place and then committed.

    The bytes go back to the pool only when no view of them is left, so that a straggling
    writer cannot harm the chunk that would get them next.
    """

    def __init__(self, pool: Pool, client: Any, hold: Any) -> None:
        self._mutex = threading.Lock()
        self._client, self._hold = client, hold
        self._committed = False
        self._start = pool.address + int(hold.offset)
        self._lent: Any = None
        claim = ffi.gc(ffi.cast("char *", self._start), lambda _: lib.shmc_abort(client, hold))
        self._data: memoryview | None = memoryview(ffi.buffer(claim, hold.nbytes))
        # A tensor holds on to this object but not to its buffer, and is a view like any other.
        weakref.finalize(self._data, _keep_until_now, pool.writable, claim).atexit = False

    @property
    def data(self) -> memoryview:
        """The chunk's bytes, to be written before `commit` and never after."""
        if (data := self._data) is None:
            raise ShmCacheError("this reservation has ended: committed, aborted or closed")
        return data

    @property
    def _address(self) -> int:
        """For a device's copy, which holds no view and must survive `Cache.close`."""
        self._lent = self.data
        return self._start

    def commit(self) -> bool:
        """Publish the chunk. False if it timed out, or the namespace was cleared meanwhile."""
        with self._mutex:
            if self._client is not None:
                status = lib.shmc_commit(self._client, self._hold)
                if status == lib.SHMC_FORKED:
                    raise error_for(status)
                self._committed = status == OK
            self._end()
            return self._committed

    def abort(self) -> None:
        """Give the room back. Does nothing after a commit."""
        with self._mutex:
            self._end()

    def _end(self) -> None:
        data, self._lent = self._data, None
        self._let_go()
        try:
            if data is not None:
                data.release()
        except BufferError:
            return  # an array still uses the view, and the bytes stay held until it has gone

    def _let_go(self) -> None:
        if self._client is not None:
            lib.shmc_abandon(self._client, self._hold)
        self._client = self._data = None

    def _orphan(self) -> None:
        """The Cache is closing. Another thread may still be writing, so its view stays valid."""
        with self._mutex:
            self._let_go()

    def __enter__(self) -> Reservation:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is None:
            self.commit()
        else:
            self.abort()


def adopt_pin(pool: Pool, client: Any, hold: Any) -> Pin:
    """Return a Pin that owns a `shmc_hold *`, which C has filled."""
    pin = Pin()
    pin._pool, pin._client, pin._hold = pool, client, hold
    pin.data = pool.readable[hold.offset : hold.offset + hold.nbytes]
    return pin


def adopt_reservation(pool: Pool, client: Any, hold: Any, owner: object = None) -> Reservation:
    """Return a Reservation that owns a `shmc_hold *`, which C has filled.

    If the hold is an element of an array, `owner` is that array.
    """
    return Reservation(pool, client, ffi.gc(hold, lambda _: owner))


def _keep_until_now(mapping: memoryview, claim: object) -> None:
    """Being this function's arguments is what kept them alive."""
