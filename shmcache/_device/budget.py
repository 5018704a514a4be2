"""How much of a GPU's memory this process may spend on registering pools.

The driver keeps page tables for registered memory on the GPU. An engine fills its GPU before we
register anything, and needs what it left free only later, under load. So free memory is not spare
memory, and two rules limit what we take.

1. All registrations together take at most an allowance, which is fixed when the GPU is first used.
   It does not grow with the free memory, which is plentiful while an engine sleeps.
2. No step takes the free memory below `FLOOR_BYTES`, whoever else has used it up.

vLLM 0.35 and 0.36 leave free 1.75 times the peak of their activations, and have seen loads need
1.45 times, so a seventh is safe to take. They also keep 512 MiB out of torch's reach, of which they
have seen a third used. Half of that is therefore the least allowance, and the other half the floor.
"""

from __future__ import annotations

import functools
import math
from collections import Counter

from shmcache._device.gpu import Gpu
from shmcache._device.settings import MEMORY_VARIABLE, registration_memory
from shmcache._util.sizes import MIB, format_size, size_flag

FLOOR_BYTES = 256 * MIB
LEAST_ALLOWANCE = 256 * MIB
#: The share of the free memory that an engine can do without.
SPARE_SHARE = 1 / 7

_USUAL_COST = 8 / 4096  # A page of 4 KiB takes one entry of 8 bytes.


def _most_cost(step_bytes: int) -> int:
    """A generous bound on one step's cost. The driver allocates page tables 2 MiB at a time."""
    return max(step_bytes // 32, 4 * MIB)


def allowance_for(cost: float) -> int:
    """A round allowance that is enough for registrations of this cost."""
    return math.ceil((1.05 * cost + 16 * MIB) / (64 * MIB)) * 64 * MIB


def how_to_make_room(allowance: int, gpu_bytes: int) -> str:
    share = math.ceil(100 * allowance / gpu_bytes) / 100
    return (
        f"To make room, lower vLLM's --gpu-memory-utilization until {format_size(allowance)} more "
        f"is free, which is {share:.2f} of this GPU, and set "
        f"{MEMORY_VARIABLE}={size_flag(allowance)}."
    )


class Budget:
    """One GPU's allowance, and what each registration has spent of it."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        free, self._total = gpu.memory()
        default = min(max(LEAST_ALLOWANCE, int(free * SPARE_SHARE)), max(free - FLOOR_BYTES, 0))
        self._allowance = default if (given := registration_memory()) is None else given
        self._spent: Counter[object] = Counter()

    def affords(self, step_bytes: int, free: int) -> bool:
        """Whether a step is within both rules, while `free` bytes of the GPU are free."""
        left = self._allowance - sum(self._spent.copy().values())
        return _most_cost(step_bytes) <= min(left, free - FLOOR_BYTES)

    def charge(self, spender: object, step_bytes: int, drop: int) -> None:
        """Count the drop in free memory over a step, unless the step cannot have caused it.

        Then somebody else allocated or freed meanwhile, and the step counts at its usual cost.
        """
        is_ours = 0 <= drop <= _most_cost(step_bytes)
        self._spent[spender] += drop if is_ours else math.ceil(step_bytes * _USUAL_COST)

    def refund(self, spender: object) -> None:
        self._spent.pop(spender, None)

    def advice(self, spender: object, registered: int, size: int) -> str:
        """Which settings would make room for a pool of `size`, of which a part is registered."""
        spent = self._spent[spender]
        needed = allowance_for(size * (spent / registered if spent and registered else _USUAL_COST))
        return (
            f"The whole pool needs up to {format_size(needed)} on {self.gpu.device}. "
            + how_to_make_room(needed, self._total)
        )


#: The first call for a GPU fixes its allowance.
budget_of = functools.cache(Budget)
