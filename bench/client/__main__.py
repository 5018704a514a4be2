"""The command line of the benchmark."""

from __future__ import annotations

import os
import signal
import sys
import time
from pathlib import Path

import click

from bench.client import network, plot, report
from bench.client.parts import PARTS
from bench.client.peers import PEERS
from bench.client.results import Results
from bench.client.settings import QUICK, Settings, Skipped

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shmcache"
_FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)


@click.command()
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option(
    "--peer",
    "peers",
    multiple=True,
    type=click.Choice([*PEERS, "none"]),
    help="Compare with this peer only. May be repeated.",
)
@click.option("--quick", is_flag=True, help="Only show that it runs, in little time and memory.")
@click.option("--out", type=_FOLDER, default="build/bench", help="For the JSON, table and plot.")
@click.option("--installed", type=_FOLDER, default=_CACHE, help="Where the peers are installed.")
def main(parts: list[str], peers: list[str], quick: bool, out: Path, installed: Path) -> None:
    """Measure shmcache: the parts that are named, or all of them."""
    network.isolate()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that servers and pools are removed
    chosen = tuple(name for name in PEERS if name in (peers or PEERS))
    settings = Settings(installed, chosen, **(QUICK if quick else {}))
    out.mkdir(parents=True, exist_ok=True)
    results, tables = Results(), []
    for name in dict.fromkeys(parts or PARTS):
        start = time.monotonic()
        try:
            results.figures[name] = list(PARTS[name].run(settings, results))
        except Skipped as reason:
            results.skipped[name] = str(reason)
        else:
            tables.append(report.table(PARTS[name].__doc__, results.figures[name]))
            click.echo(tables[-1])
            click.echo(f"({name} took {time.monotonic() - start:.0f} s)\n", err=True)
        # After each part, so that a failure loses only that part.
        (out / "results.json").write_text(report.as_json(results, settings))
        (out / "results.md").write_text("\n".join([*tables, report.summary(results)]), "utf-8")
    click.echo(report.summary(results))
    if "compare" in results.figures:
        plot.draw(results, out / "results.svg")
    click.echo(f"The results are in {out}.")


if __name__ == "__main__":
    main(prog_name="python -m bench.client")
