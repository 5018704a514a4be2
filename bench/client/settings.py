"""How large a run is."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from bench.client.payload import GIB, MIB


class Skipped(Exception):
    """A peer or a part cannot run here. The message says why."""


@dataclass(frozen=True)
class Settings:
    installed: Path  # the folder that `make bench-peers` fills
    peers: tuple[str, ...] = ()
    rounds: int = 9
    round_bytes: int = 128 * MIB  # several times the CPU's cache
    round_seconds: float = 0.2  # ends a round of calls that are slow, or have no natural end
    writers: tuple[int, ...] = (2, 8, 64)
    chunk_counts: tuple[int, ...] = (10_000, 100_000, 1_000_000)
    large_pool: int = 16 * GIB

    @property
    def working_set(self) -> int:
        return self.rounds * self.round_bytes

    @property
    def capacity(self) -> int:
        """Room enough that no peer starts to evict: the most eager does so at 80%."""
        return (self.working_set * 5 // 4 // (32 * MIB) + 4) * 32 * MIB


#: Shows in seconds that everything runs. Its figures mean little.
QUICK = {
    "rounds": 2,
    "round_bytes": 32 * MIB,
    "round_seconds": 0.02,
    "writers": (2,),
    "chunk_counts": (5_000, 10_000),
    "large_pool": 128 * MIB,
}
