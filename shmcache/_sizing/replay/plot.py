"""Hit ratio against size, as a picture."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from shmcache._sizing.replay.run import Outcome
from shmcache.errors import ShmCacheError

_LINES: dict[str, tuple[str, dict[str, Any]]] = {
    "optimum": ("optimum", {"color": "0.6", "linestyle": ":"}),
    "shmcache": ("shmcache", {"color": "tab:blue", "linewidth": 2.5, "zorder": 3}),
    "arc": ("ARC", {"color": "tab:green"}),
    "lru_timed": ("LRU, storing as requests end", {"color": "tab:orange", "linestyle": "--"}),
    "lru": ("LRU", {"color": "tab:orange"}),
    "private": ("shmcache, split among the workers", {"color": "tab:red", "linestyle": "--"}),
}


def new_figure(path: Path) -> Any:
    """Fails now, and not after a long replay, if the plot could not be written."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ShmCacheError("a plot needs matplotlib: pip install matplotlib") from None
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    if path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"{path.name} must end in the picture's format, like .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise ValueError(f"there is no folder {path.parent}")
    return figure


def draw(
    figure: Any,
    outcomes: Sequence[Outcome],
    policies: Collection[str],
    labels: Sequence[str],
    title: str,
) -> None:
    axes = figure.add_subplot()
    capacities = [outcome.blocks for outcome in outcomes]
    for field, (name, style) in _LINES.items():
        if field in policies:
            percents = [100 * getattr(outcome, field) for outcome in outcomes]
            axes.plot(capacities, percents, marker=".", label=name, **style)
    axes.set_xscale("log")
    axes.set_xticks(capacities, labels)
    axes.minorticks_off()
    axes.set(xlabel="room in the pool", ylabel="blocks hit, %", ylim=(0, None))
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
