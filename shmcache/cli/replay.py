"""`shmcache replay`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, get_args

import click
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from shmcache._sizing import model_config
from shmcache._sizing.replay import plot, run
from shmcache._sizing.replay.capacities import DEFAULT_SIZES, parse_capacities
from shmcache._sizing.replay.prompts import SessionRows
from shmcache._sizing.replay.trace import DEFAULT_BLOCK_TOKENS, Trace, read_traces
from shmcache._util.sizes import format_size
from shmcache._util.text import counted, printable
from shmcache.cli.options import json_option, kv_dtype_option, print_json
from shmcache.errors import ShmCacheError


@click.command()
@click.argument("files", metavar="TRACE...", nargs=-1, required=True, type=click.File("rb"))
@click.option(
    "--sizes",
    default=DEFAULT_SIZES,
    show_default=True,
    metavar="LIST",
    help="Shares of the trace's unique blocks or, with --model, amounts like 64GiB.",
)
@click.option("--model", metavar="MODEL", help="A Hugging Face config, folder or name.")
@kv_dtype_option
@click.option(
    "--block-tokens",
    type=click.IntRange(min=1),
    metavar="N",
    help="The tokens that each of the trace's hash_ids stands for.  "
    f"[default: the rows' block_tokens, else {DEFAULT_BLOCK_TOKENS}]",
)
@click.option(
    "--session-rows",
    type=click.Choice(get_args(SessionRows), case_sensitive=False),
    default="auto",
    show_default=True,
    help="Whether a row with a session_id holds only its turn, as in AIPerf, or its whole prompt.",
)
@click.option(
    "--workers",
    type=click.IntRange(1, 1024),
    default=1,
    metavar="N",
    help="Also split each size among N private caches, which take requests in turn.",
)
@click.option(
    "--plot",
    "picture",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also draw the result to a .png, .svg or .pdf file.",
)
@click.option("--pool", expose_value=False, help="Ignored: a replay makes pools of its own.")
@json_option
def replay(
    files: Sequence[IO[bytes]],
    sizes: str,
    model: str | None,
    kv_dtype: str | None,
    block_tokens: int | None,
    session_rows: SessionRows,
    workers: int,
    picture: Path | None,
    as_json: bool,
) -> None:
    """Show a trace's hit ratio at each size of pool.

    TRACE is JSON Lines, gzipped or not, or - for standard input. Each line is a request like
    {"input_length": 1024, "hash_ids": [0, 1]}, in which equal ids mean equal blocks. With
    "timestamp", "duration_ms" and "finish_reason", requests are stored as the vLLM connector stores
    them. Several files are merged by their timestamps.
    """
    token_bytes = _token_bytes(model, kv_dtype)
    try:
        figure = plot.new_figure(picture) if picture else None
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--plot") from None
    names = [printable(os.path.basename(getattr(file, "name", "<stdin>"))) for file in files]
    with _within_memory():
        trace = read_traces(list(zip(files, names, strict=True)), block_tokens, session_rows)
    for warning in trace.warnings:
        click.echo(f"warning: {printable(warning)}", err=True)
    name, block_tokens = ", ".join(names), trace.block_tokens
    block_bytes = token_bytes and token_bytes * block_tokens
    try:
        capacities = parse_capacities(sizes, trace.unique_blocks, block_bytes)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--sizes") from None

    with _within_memory():
        outcomes = _run_with_progress(trace, capacities, workers)
    policies = _policies(trace, workers)
    if as_json:
        facts = {"trace": name, "block_tokens": block_tokens, "workers": workers}
        print_json(facts | _report(trace, outcomes, block_bytes))
    else:
        click.echo(
            f"{name}: {counted(trace.requests, 'request')}, {counted(trace.blocks, 'block')} "
            f"of {block_tokens} tokens, {trace.unique_blocks:,} unique"
        )
        Console().print(_table(trace, outcomes, block_bytes, policies))
    if figure:
        labels = [
            _memory(capacity, block_bytes) or _share(capacity, trace) for capacity in capacities
        ]
        plot.draw(figure, outcomes, policies, labels, name)
        figure.savefig(picture)


@contextlib.contextmanager
def _within_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise ShmCacheError("there is not enough memory for this trace; use part of it") from None


def _token_bytes(model: str | None, kv_dtype: str | None) -> int | None:
    if model is not None:
        return model_config.model_size(model_config.load_config(model), kv_dtype).bytes_per_token
    if kv_dtype:
        raise click.UsageError("--kv-dtype needs --model")
    return None


def _run_with_progress(trace: Trace, capacities: Sequence[int], workers: int) -> list[run.Outcome]:
    hidden = not sys.stderr.isatty()
    with Progress(console=Console(stderr=True), transient=True, disable=hidden) as progress:
        task = progress.add_task("replaying", total=1)
        return run.replay(
            trace, capacities, workers, lambda done: progress.update(task, completed=done)
        )


def _policies(trace: Trace, workers: int) -> dict[str, str]:
    """The fields of an outcome that are worth showing, with their headings."""
    timed = {"lru_timed": "timed LRU"} if trace.has_durations else {}
    private = {"private": f"{workers} private"} if workers > 1 else {}
    return {
        "shmcache": "shmcache",
        **({"with_tails": "with tails"} if trace.tails else {}),
        "lru": "LRU",
        **timed,
        "arc": "ARC",
        "optimum": "optimum",
        **private,
    }


def _report(
    trace: Trace, outcomes: Sequence[run.Outcome], block_bytes: int | None
) -> dict[str, Any]:
    def size(outcome: run.Outcome) -> dict[str, Any]:
        ratios = dataclasses.asdict(outcome)
        blocks = ratios.pop("blocks")
        return {
            "blocks": blocks,
            "bytes": block_bytes and blocks * block_bytes,
            "hit_ratio": ratios,
        }

    return {
        "requests": trace.requests,
        "blocks": trace.blocks,
        "unique_blocks": trace.unique_blocks,
        "sizes": [size(outcome) for outcome in outcomes],
    }


def _share(capacity: int, trace: Trace) -> str:
    return f"{float(f'{100 * capacity / trace.unique_blocks:.2g}'):g}%"


def _memory(capacity: int, block_bytes: int | None) -> str:
    return format_size(capacity * block_bytes) if block_bytes else ""


def _table(
    trace: Trace, outcomes: Sequence[run.Outcome], block_bytes: int | None, policies: dict[str, str]
) -> Table:
    table = Table(box=None, pad_edge=False)
    for heading in ("room", "blocks", *(["memory"] if block_bytes else []), *policies.values()):
        table.add_column(heading, justify="right", overflow="fold")
    for outcome in outcomes:
        capacity = outcome.blocks
        cells = (_share(capacity, trace), f"{capacity:,}", _memory(capacity, block_bytes))
        table.add_row(*filter(None, cells), *(f"{getattr(outcome, p):.1%}" for p in policies))
    return table
