"""Zero-copy access to one chunk: a pin to read it, and a reservation to write it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import numpy.typing as npt

from shmcache._pool.extension import PinBase, ReservationBase, configure
from shmcache._pool.keys import held_form
from shmcache._pool.mapping import Pool
from shmcache._pool.native import PUT_RESULTS, address_of, error_for, ffi, lib, require_ok
from shmcache._pool.tensor_meta import label_of, read_label
from shmcache.errors import PinExpired, ShmCacheError

if TYPE_CHECKING:
    import torch

    from shmcache._pool.extension import Attachment

T = TypeVar("T")


class Pin(PinBase):
    """A chunk that is held in place, so that it can be read with no copy. See `Cache.pin`.

    What was read is proven good only when `release` returns, which leaving a `with` block calls.
    A pin that is never released holds its chunk until it times out. A view that outlives its pin or
    its cache may show another chunk's bytes, but never crashes.
    """

    __slots__ = ()

    @property
    def dtype(self) -> str | None:
        """The name of the dtype that was stored, such as "bfloat16", or None for plain bytes."""
        return read_label(self._label, len(self.data))[0]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that was stored, or `(nbytes,)` for plain bytes."""
        return read_label(self._label, len(self.data))[1]

    def numpy(self) -> npt.NDArray[Any]:
        """Return the chunk as a read-only array, with no copy.

        Raises:
            TypeError: NumPy does not have the chunk's dtype, as with bfloat16.
        """
        try:
            dtype = np.dtype(self.dtype or "uint8")
        except TypeError:
            raise TypeError(f"NumPy has no {self.dtype}; use .tensor() or .data") from None
        return np.frombuffer(self.data, dtype).reshape(self.shape)

    def tensor(self) -> torch.Tensor:
        """Return the chunk as a CPU tensor, with no copy.

        Never write to it. torch cannot enforce that, and every reader would see the change.

        Raises:
            TypeError: torch does not have the chunk's dtype.
        """
        import torch

        dtype = getattr(torch, self.dtype or "uint8", None)
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"torch has no dtype {self.dtype}; use .numpy() or .data")
        hold = self._hold
        if not hold.nbytes:
            return torch.empty(self.shape, dtype=dtype)
        # torch warns about a read-only buffer, so it gets a writable view of the same mapping.
        writable = memoryview(self.data.obj)[hold.offset : hold.offset + hold.nbytes]
        return torch.frombuffer(writable, dtype=dtype).reshape(self.shape)

    def renew(self) -> None:
        """Start the pin's timeout again.

        Raises:
            PinExpired: The pin had timed out, and its chunk was recycled.
            ShmCacheError: The pin was released.
        """
        if (status := self._renew()) == lib.SHMC_CLOSED:
            raise ShmCacheError("this pin was released; pin the key again")
        require_ok(status)

    def release(self) -> None:
        """Let go of the chunk, and confirm what was read. A second call does nothing.

        Raises:
            PinExpired: The pin timed out and its chunk was recycled, so discard what was read.
        """
        self.__exit__(None, None, None)

    @property
    def _hold(self) -> Any:
        return ffi.cast("shmc_hold *", self._hold_address)


def try_release(pin: Pin) -> bool:
    """Release a pin. Returns whether what was read through it is good."""
    try:
        pin.release()
    except PinExpired:
        return False
    return True


class Reservation(ReservationBase):
    """Room for one chunk, to be filled in place and then committed. See `Cache.reserve`.

    Leaving a `with` block commits it, or aborts it if there is an exception. Dropping it aborts
    it. The bytes go back to the pool only when no view of them is left, so that a late writer
    cannot harm the chunk that gets them next.
    """

    @property
    def data(self) -> memoryview:
        """The chunk's bytes, to be written before `commit` and never after.

        Raises:
            ShmCacheError: The reservation was committed or aborted, or its cache was closed.
        """
        return _unless_ended(self._view())

    def commit(self) -> bool:
        """Publish the chunk. A second call gives the same answer.

        Returns:
            False if the pool's pin timeout, a `clear`, an `abort` or the cache's close came first.
        """
        return self._finish(True)

    def abort(self) -> None:
        """Free the key at once, and the room when no view is left. After a commit, do nothing."""
        self._finish(False)

    @property
    def _address(self) -> int:
        """The bytes' address, for a device. They then stay held even if the cache is closed."""
        return _unless_ended(self._give_address())


configure(Pin, np.ndarray, PUT_RESULTS, held_form, label_of, error_for)


def attachment_of(pool: Pool, client: Any) -> Attachment:
    """Describe a client's handle for the objects that are written in C."""
    return address_of(client), pool.address, client, pool.readable


def adopt_pin(pool: Pool, client: Any, hold: Any) -> Pin:
    """Return a Pin that owns a `shmc_hold *`, and releases it even if the Pin is only dropped.

    Adopt a hold of zeros before C fills it, so that no interrupt can come between the two.
    """
    return Pin(attachment_of(pool, client), address_of(hold), hold)


def adopt_reservation(pool: Pool, client: Any, hold: Any) -> Reservation:
    """Return a Reservation that owns a `shmc_hold *`. As for `adopt_pin`, C fills it later."""
    return Reservation(attachment_of(pool, client), address_of(hold), hold)


def _unless_ended(result: T | None) -> T:
    if result is None:
        raise ShmCacheError("this reservation has ended: committed, aborted or closed")
    return result
