"""`shmcache doctor`."""

from __future__ import annotations

from dataclasses import asdict

import click
from rich.console import Group
from rich.table import Table
from rich.text import Text

from shmcache._diagnostics.doctor import Finding, examine
from shmcache._pool.location import Location
from shmcache._util.sizes import Share, parse_pool_request
from shmcache.cli.options import Parsed, json_option, pool_option, print_json
from shmcache.cli.screen import paragraph, show

_MARKS = {"ok": ("ok", "green"), "warning": ("warn", "yellow"), "failure": ("FAIL", "bold red")}
_INDENT = 20


@click.command()
@pool_option
@json_option
@click.option(
    "--size",
    type=Parsed("size", parse_pool_request),
    envvar="SHMCACHE_SIZE",
    help="Check that a pool of this size would fit.",
)
def doctor(location: Location, as_json: bool, size: int | Share | None) -> None:
    """Find what stops a pool from running well here.

    It changes nothing. The exit status is 1 if a check fails, and 0 for mere warnings.
    """
    findings = examine(location, size)
    ok = all(finding.status != "failure" for finding in findings)
    if as_json:
        print_json({"pool": location.name, "ok": ok, "checks": list(map(asdict, findings))})
    else:
        show(_report(findings))
    if not ok:
        raise SystemExit(1)


def _report(findings: list[Finding]) -> Table:
    grid = Table(box=None, pad_edge=False, show_header=False)
    grid.add_column(width=4)
    grid.add_column(width=12, style="bold")
    grid.add_column(overflow="fold")
    for finding in findings:
        fixes = (paragraph(f"- {fix}", "cyan", indent=_INDENT, hang=2) for fix in finding.fix)
        detail = Group(paragraph(finding.detail, indent=_INDENT), *fixes)
        grid.add_row(Text(*_MARKS[finding.status]), finding.check, detail)
    return grid
