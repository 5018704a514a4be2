"""The comparison as a picture."""

from __future__ import annotations

from pathlib import Path

from bench.client.report import number
from bench.client.results import Results

_PANELS = [
    ["key in cache", "lookup, 512 keys", "pin, view and release, 64 KiB"],
    ["get_into, 64 KiB", "get_into, 2 MiB", "get_into, 32 MiB"],
    ["put, 64 KiB", "put, 2 MiB", "put, 32 MiB"],
]
_COLOURS = {"shmcache": "#d9480f", "memcpy": "#ced4da", "bare loop": "#ced4da"}
_PEER = "#5c7f9e"


def draw(results: Results, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "bench"})
    picture = Figure(figsize=(10, 6), layout="constrained")
    for operations, panels in zip(_PANELS, picture.subplots(3, 3), strict=True):
        subjects = list(results.row(operations[0]))
        for operation, panel in zip(operations, panels, strict=True):
            row = results.row(operation)
            values = [figure.median for figure in row.values()]
            colours = [_COLOURS.get(subject, _PEER) for subject in row]
            bars = panel.barh([subjects.index(subject) for subject in row], values, color=colours)
            panel.bar_label(bars, [number(value) for value in values], padding=3)
            if row["shmcache"].unit == "µs":
                panel.set(xscale="log", xlim=(min(values) / 3, max(values) * 12))
                scale = "µs, log scale: less is better"
            else:
                panel.set(xlim=(0, max(values) * 1.18))
                scale = "GB/s: more is better"
            panel.set_title(operation, loc="left", fontweight="bold", fontsize=10)
            panel.set_xlabel(scale, loc="left", color="#495057")
            panel.set_yticks(range(len(subjects)), subjects)
            panel.set_ylim(len(subjects) - 0.4, -0.6)
            panel.tick_params(which="both", length=0, labelbottom=False)
            panel.tick_params(labelleft=panel is panels[0])
            panel.spines[["top", "right", "bottom"]].set_visible(False)
    machine = results.machine
    picture.suptitle(
        f"From Python, one call at a time, on {machine['cpus']} CPUs ({machine['cpu']})"
    )
    picture.savefig(path, metadata={"Date": None})
