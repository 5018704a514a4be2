from collections.abc import Callable
from typing import Any, TypeAlias

from typing_extensions import Self

from shmcache._pool.chunk import Pin
from shmcache.errors import PutResult

# The addresses of a shmc_client and of the mapping, the client's handle, and a view of the mapping.
Attachment: TypeAlias = tuple[int, int, Any, memoryview | None]

class ClientBase:
    @property
    def _client(self) -> Any: ...
    def __contains__(self, key: bytes | str, /) -> bool:
        """Return whether the key is present. This changes nothing, not even the chunk's age."""

    def _pin(self, key: bytes | str, timeout_ms: int = 0, /) -> Pin:
        """Return a pin that releases itself if it is dropped, or raise `KeyError`."""

    def _set_attachment(self, attachment: Attachment, /) -> None: ...

class PinBase:
    def __new__(cls, attachment: Attachment, hold_address: int, storage: object, /) -> Self: ...
    @property
    def data(self) -> memoryview:
        """The chunk's bytes, as a read-only memoryview."""

    @property
    def _address(self) -> int: ...
    @property
    def _hold_address(self) -> int: ...
    @property
    def _label(self) -> bytes: ...
    def _copy(self) -> bytes: ...
    def _renew(self) -> int: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *error: object) -> None: ...

class ReservationBase:
    def __new__(cls, attachment: Attachment, hold_address: int, storage: object, /) -> Self: ...
    def _finish(self, commit: bool, /) -> bool: ...
    def _give_address(self) -> int | None: ...
    def _orphan(self) -> None: ...
    def _view(self) -> memoryview | None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *error: object) -> None: ...

def configure(
    pin_type: type[Pin],
    array_type: type,
    put_results: tuple[PutResult, ...],
    held_form: Callable[[bytes | str], tuple[bytes, int]],
    label_of: Callable[[Any, tuple[int, ...]], bytes],
    error_for: Callable[[int], Exception],
    /,
) -> None:
    """Give the C the parts of the Python side that it uses. This comes before any object's use."""

def make_shortcut(owner: type, name: str, general: object, docstring: str, /) -> object:
    """Return a method that serves the usual call in C, and passes the others to `general`."""

def pack_short_keys(keys: object, /) -> bytes | None:
    """Return an array of shmc_key, or None unless this is a list of keys that need no digest."""
