"""What a run has found."""

from __future__ import annotations

import os
import platform
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.client.payload import GIB
from bench.client.timing import Figure


def _machine() -> dict[str, Any]:
    from shmcache._pool.copy_threads import copy_threads

    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "cpu": model[1] if model else platform.machine(),
        "cpus": len(os.sched_getaffinity(0)),
        "copy_threads": copy_threads(),
        "memory_gib": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // GIB,
        "linux": platform.release(),
        "python": platform.python_version(),
        "load_at_start": round(os.getloadavg()[0], 2),
    }


@dataclass
class Results:
    machine: dict[str, Any] = field(default_factory=_machine)
    versions: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    figures: dict[str, list[Figure]] = field(default_factory=dict)  # by part

    def row(self, operation: str) -> dict[str, Figure]:
        """One operation's figures, by subject."""
        return {
            figure.subject: figure
            for figures in self.figures.values()
            for figure in figures
            if figure.operation == operation
        }
