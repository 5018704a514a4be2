"""A client's prefetch, and the thread that carries it on while the client does other work.

A request to the daemon holds at most `SHMC_TIER_WINDOW` keys, so a long prefix takes several. The
client learns what has arrived by looking in the pool. The daemon's reply only adds which tier
served the keys and why it stopped.
"""

from __future__ import annotations

import functools
import logging
import math
import os
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection
from typing import Any, Protocol

from shmcache._pool.keys import PACKED_KEY_BYTES
from shmcache._pool.native import ffi, lib, require_count, require_ok

log = logging.getLogger(__name__)

TIER_NAMES = ("disk", "remote")
POLL_MS = 10  # Deadlines, cancellations and the daemon's death ring no doorbell.

_RETRY_SECONDS = 0.05
_RENEW_SECONDS = 0.1


class MappedPool(Protocol):
    """What the clients' side of the tiers needs of a `mapping.Pool`, which imports it."""

    handle: Any
    name: str
    foreign_owner: int | None


def served_tiers(pool: MappedPool) -> tuple[str, ...]:
    """The names of the tiers that a live daemon runs for this pool, in the order of reading."""
    enabled = lib.shmc_tier_enabled(pool.handle) if lib.shmc_tier_is_served(pool.handle) else 0
    return tuple(name for tier, name in enumerate(TIER_NAMES) if enabled >> tier & 1)


def namespace_capacity(client: Any) -> int:
    """The most bytes that the client's namespace can hold: the pool's capacity, or its quota."""
    return require_count(lib.shmc_tier_capacity(client))


class Prefetch:
    """Brings one prefix from the tiers into the pool. No method blocks, and threads may share it.

    With `pin`, every leading chunk is pinned from its arrival until `close`, and a full pool
    makes the prefetch wait for room instead of ending it.

    Attributes:
        done: Whether reading has ended, for whatever reason.
        timed_out: Whether the deadline ended it while the tiers may have had more.
    """

    def __init__(
        self,
        pool: MappedPool,
        client: Any,
        packed_keys: bytes,
        timeout: float,
        *,
        tiers: Collection[str] = TIER_NAMES,
        pin: bool = False,
        cancelled: Callable[[], bool] = lambda: False,
        on_done: Callable[[int], None] = lambda present: None,
    ) -> None:
        self._deadline = _deadline_after(timeout)
        require_ok(lib.shmc_usable(client))
        self._pool, self._client, self._keys = pool, client, packed_keys
        self._cancelled, self._on_done = cancelled, on_done
        self._total = total = len(packed_keys) // PACKED_KEY_BYTES
        self._tiers = [name for name in served_tiers(pool) if name in tiers]
        self._options = sum(1 << tier for tier, name in enumerate(TIER_NAMES) if name not in tiers)
        self._options |= 0 if pin else lib.SHMC_TIER_NOT_PINNED
        self._mutex = threading.Lock()
        self._pins: Any = None
        if pin:
            self._pins = ffi.new("shmc_hold[]", total)
            # The destructor is written in C, so that an interrupt cannot skip it.
            release = functools.partial(lib.shmc_tier_release_pins, client, self._pins)
            self._pins_owner = ffi.gc(ffi.cast("size_t", total), release)
        self._ticket = 0  # This names the open request, which covers the keys in `_window`.
        self._window = range(0)
        self._next_request = 0.0
        self._source_of: dict[int, str] = {}  # The tier that served each position.
        self._present = self._present_at_start = self._count_present()
        self.done = self.timed_out = False
        self._renewed = time.monotonic()

    def start(self) -> Prefetch:
        """Sends the first request, and leaves the rest to the pool's watcher thread."""
        if self.advance():
            _watchers.setdefault(self._pool, _Watcher()).add(self, self._pool)
        return self

    def poll(self) -> int:
        """Returns how many leading keys are present, and renews their pins."""
        self.advance()
        return self._present

    @property
    def arrived(self) -> int:
        """How many leading chunks are present that were not at the start."""
        return max(0, self._present - self._present_at_start)

    @property
    def sources(self) -> dict[str, int]:
        """How many of the chunks that arrived came from each tier."""
        positions = range(self._present_at_start, self._present)
        return dict(Counter(filter(None, map(self._source_of.get, positions))))

    def extend(self, seconds: float) -> None:
        """Moves the deadline to `seconds` from now. Zero stops reading and keeps the pins."""
        self._deadline = _deadline_after(seconds)
        self.advance()

    def close(self) -> None:
        """Stops reading and releases the pins. A second call does nothing."""
        with self._mutex:
            self._withdraw()
            self.done = True
            if self._pins is not None:
                self._pins = None
                ffi.release(self._pins_owner)

    def advance(self) -> bool:
        """Takes note of arrivals and sends the next request if it is due. False once done."""
        if not self._mutex.acquire(blocking=False):
            return True  # Another thread is doing the same.
        try:
            if self.done:
                self._note_arrivals()
                return False
            if self._step():
                return True
            self.done = True
        finally:
            self._mutex.release()
        self._on_done(self._present)
        return False

    def _step(self) -> bool:
        handle, now = self._pool.handle, time.monotonic()
        wanted = (
            self._tiers
            and not self._cancelled()
            and lib.shmc_usable(self._client) == lib.SHMC_OK
            and lib.shmc_tier_is_served(handle)
        )
        # The request is looked at before the pool, so an answer is never seen without its chunks.
        answered = self._ticket and not lib.shmc_tier_is_open(handle, self._ticket)
        self._note_arrivals()
        if answered:
            wanted = wanted and self._may_have_more(now)
            self._ticket = 0
        if not wanted or self._present == self._total or now >= self._deadline:
            self.timed_out = bool(wanted) and self._present < self._total
            self._withdraw()
            return False
        if not self._ticket and now >= self._next_request:
            self._window = range(self._total)[self._present :][: lib.SHMC_TIER_WINDOW]
            keys = self._keys[
                self._window.start * PACKED_KEY_BYTES : self._window.stop * PACKED_KEY_BYTES
            ]
            ticket = lib.shmc_tier_ask(self._client, keys, len(self._window), self._options)
            self._ticket = max(0, ticket)  # If the queue is full, the next step tries again.
        return True

    def _may_have_more(self, now: float) -> bool:
        """Whether the answered request should be followed by another."""
        if self._present >= self._window.stop:
            return True
        reply = self._reply()
        if reply is None:
            return False
        evicted = self._present < self._window.start + reply.reached
        lacks_room = evicted or reply.outcome == lib.SHMC_TIER_NO_ROOM
        self._next_request = now + _RETRY_SECONDS
        return reply.outcome == lib.SHMC_TIER_DEFERRED or (lacks_room and self._pins is not None)

    def _note_arrivals(self) -> None:
        present, now = self._count_present(), time.monotonic()
        if present > self._present and self._tiers:
            reply = self._reply()
            remote_from = self._window.start + reply.before_remote if reply else present
            for position in range(self._present, present):
                self._source_of[position] = self._tiers[0 if position < remote_from else -1]
        self._present = present
        if self._pins is not None and now - self._renewed >= _RENEW_SECONDS:
            self._renewed = now
            lib.shmc_tier_renew_pins(self._client, self._pins, self._total)

    def _count_present(self) -> int:
        prefix = self._client, self._keys, self._total
        if self._pins is None:
            return max(0, int(lib.shmc_tier_present(*prefix)))
        return max(0, int(lib.shmc_tier_pin_prefix(*prefix, self._pins)))

    def _reply(self) -> Any:
        reply = ffi.new("shmc_tier_reply *")
        if self._ticket and lib.shmc_tier_get_reply(self._pool.handle, self._ticket, reply):
            return reply
        return None

    def _withdraw(self) -> None:
        if self._ticket:
            lib.shmc_tier_finish(self._pool.handle, self._ticket)
            self._ticket = 0


def _deadline_after(timeout: float) -> float:
    try:
        if 0 <= timeout < math.inf:
            return time.monotonic() + float(timeout)
    except TypeError:
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}") from None
    raise ValueError(f"timeout must be a finite number of seconds, zero or more: {timeout!r}")


class _Watcher:
    """Advances one pool's open prefetches, on a thread that runs only while there are some.

    The caller of `add` may be interrupted at any instruction, so it holds no lock and sets no
    flag. The thread claims the role of watcher itself, and a second thread that finds the role
    taken just ends.
    """

    def __init__(self) -> None:
        self._added: deque[Prefetch] = deque()
        self._role = threading.Lock()

    def add(self, prefetch: Prefetch, pool: MappedPool) -> None:
        self._added.append(prefetch)
        if self._role.locked():
            # The daemon may have answered before the watcher knew of this prefetch.
            lib.shmc_tier_ring_doorbell(pool.handle, lib.SHMC_TIER_ANSWERED)
        else:
            name = "shmcache-prefetch"
            threading.Thread(target=self._run, args=(pool,), name=name, daemon=True).start()

    def _run(self, pool: MappedPool) -> None:
        # A prefetch that is added just before the role is given up is found by the next check.
        while self._added and self._role.acquire(blocking=False):
            try:
                self._watch(pool)
            finally:
                self._role.release()

    def _watch(self, pool: MappedPool) -> None:
        watched: list[Prefetch] = []
        while True:
            doorbell = lib.shmc_tier_doorbell(pool.handle, lib.SHMC_TIER_ANSWERED)
            while self._added:
                watched.append(self._added.popleft())
            watched = list(filter(_advance, watched))
            if not watched:
                return
            lib.shmc_tier_wait(pool.handle, lib.SHMC_TIER_ANSWERED, doorbell, POLL_MS)


def _advance(prefetch: Prefetch) -> bool:
    try:
        return prefetch.advance()
    except BaseException:  # A future's callback may call sys.exit(), and others still wait.
        log.exception("a prefetch or its callback failed")
        return False


_watchers: weakref.WeakKeyDictionary[MappedPool, _Watcher] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_watchers.clear)
