"""Printing for people: in colour and fitted to a terminal, or plain and uncut into a pipe."""

from __future__ import annotations

import sys
import textwrap
from collections.abc import Iterable, Sequence

import click
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from shmcache._util.text import printable

WIDTH = 80
_PIPE_WIDTH = 2000  # so that no name is folded, and grep finds it


def console(width: int | None = None) -> Console:
    """Markup is off, so that no name is ever taken for it."""
    return Console(markup=False, emoji=False, highlight=False, width=width)


def show(view: RenderableType) -> None:
    if sys.stdout.isatty():
        console().print(view)
        return
    lines = console(_PIPE_WIDTH).render_lines(view, pad=False)
    text = "\n".join("".join(piece.text for piece in line).rstrip() for line in lines)
    encoding = sys.stdout.encoding or "utf-8"
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding))


def line_width() -> int:
    """The columns that prose and bars may take."""
    return min(console().width, WIDTH) if sys.stdout.isatty() else WIDTH


def paragraph(text: str, style: str = "", *, indent: int = 0, hang: int = 0) -> Text:
    """Prose, wrapped to fit beside `indent` columns. Paths and names are not broken."""
    wrapper = textwrap.TextWrapper(
        max(line_width() - indent, 20),
        subsequent_indent=" " * hang,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return Text(wrapper.fill(printable(text)), style, overflow="fold")


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], text: Sequence[int]) -> Table:
    """The columns at the positions in `text` hold words, and may fold. The rest hold figures."""
    grid = Table(box=None, pad_edge=False, header_style="bold", show_header=any(headings))
    for position, heading in enumerate(headings):
        words = position in text
        grid.add_column(
            heading, justify="left" if words else "right", no_wrap=not words, overflow="fold"
        )
    for row in rows:
        grid.add_row(*(Text(printable(cell)) for cell in row))
    return grid
