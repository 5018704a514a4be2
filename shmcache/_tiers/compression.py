"""Decides whether a tier compresses what it writes.

Compression saves a third of the space and of the device's time, and costs processor time. A tier
that keeps up has time to spare. One that is behind does whichever moves chunks faster, which it
finds by trying the other way now and then.
"""

from __future__ import annotations

from typing import Literal

from shmcache._util.sizes import MIB

Mode = Literal["auto", "on", "off"]
MODES = ("auto", "on", "off")

_BEHIND_BYTES = 64 * MIB
_MEASURED_BYTES = 16 * MIB  # A smaller write says more of latency than of speed.
# About what one core compresses in a second. It only rules out trials that could not win.
_CORE_BYTES_PER_SECOND = 500 * MIB
# The first trial comes after this much time behind. Later ones take 1/20 of the time at most.
_TRIAL_SECONDS, _TRIAL_RATIO = 1.0, 20


class Compression:
    """One tier's choice. Only its writer calls this."""

    def __init__(self, mode: Mode, cores: int) -> None:
        self._mode = mode
        self._codec_speed = cores * _CORE_BYTES_PER_SECOND
        self._behind = False
        self._helps = False
        self._speed = 0.0  # The chunks' bytes per second, in the way that `_helps` says.
        self._until_trial = _TRIAL_SECONDS

    def choose(self, waiting_bytes: int) -> bool:
        """Whether to compress the next write. `waiting_bytes` includes it."""
        if self._mode != "auto":
            return self._mode == "on"
        self._behind |= waiting_bytes > _BEHIND_BYTES
        if not self._behind:
            return True
        if self._until_trial <= 0 and (self._helps or self._codec_speed > self._speed):
            return not self._helps
        return self._helps

    def note_write(self, compressed: bool, nbytes: int, seconds: float) -> None:
        if not self._behind or nbytes < _MEASURED_BYTES:
            return
        speed = nbytes / seconds
        if compressed == self._helps:
            self._speed = (speed + (self._speed or speed)) / 2
            self._until_trial -= seconds
            return
        self._until_trial = max(_TRIAL_SECONDS, _TRIAL_RATIO * seconds)
        if speed > self._speed:
            self._helps, self._speed = compressed, speed

    def note_caught_up(self) -> None:
        self._behind = False
