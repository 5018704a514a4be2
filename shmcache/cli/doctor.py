"""`shmcache doctor`."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING

import click
from rich.console import Group
from rich.table import Table
from rich.text import Text

from shmcache._device.settings import check_gpu_settings
from shmcache._diagnostics.doctor import Finding, examine
from shmcache._pool.location import Location
from shmcache._util.sizes import RelativeSize, format_size, parse_pool_request
from shmcache.cli.options import Parsed, json_option, pool_option, print_json
from shmcache.cli.screen import paragraph, show, table

if TYPE_CHECKING:
    from shmcache._diagnostics.gpu import RegistrationCost, Speed

_LABELS = {"ok": ("ok", "green"), "warning": ("warn", "yellow"), "failure": ("FAIL", "bold red")}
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
@click.option(
    "--gpu", is_flag=True, help="Also test and time each way of copying on the first GPU."
)
def doctor(location: Location, as_json: bool, size: int | RelativeSize | None, gpu: bool) -> None:
    """Find what stops a pool from running well here.

    It changes nothing. The exit status is 1 if a check fails, and 0 for mere warnings.
    """
    check_gpu_settings()
    location = location.for_administration()
    findings = examine(location, size)
    gpu_findings, speeds, cost = _examine_gpu(location, size) if gpu else ([], [], None)
    findings += gpu_findings
    ok = all(finding.status != "failure" for finding in findings)
    if as_json:
        report = {"pool": location.name, "ok": ok, "checks": list(map(asdict, findings))}
        figures = {
            "gpu_speeds": list(map(asdict, speeds)),
            "gpu_registration": cost and asdict(cost),
        }
        print_json(report | (figures if gpu else {}))
    else:
        show(Group(_report(findings), Text(), _speeds(speeds)) if speeds else _report(findings))
    if not ok:
        raise SystemExit(1)


def _examine_gpu(
    location: Location, size: int | RelativeSize | None
) -> tuple[list[Finding], list[Speed], RegistrationCost | None]:
    try:
        from shmcache._diagnostics.gpu import examine_gpu  # It imports torch, which is optional.
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        detail = "The check needs torch, which is not installed."
        fix = "Run this in the engine's environment."
        return [Finding("gpu", "failure", detail, (fix,))], [], None
    report = examine_gpu(location, size)
    return report.findings, report.speeds, report.registration


def _speeds(speeds: list[Speed]) -> Table:
    rows = [
        [
            format_size(speed.page_bytes) if speed.page_bytes else "",
            "plain pinned copy" if speed.method == "plain" else speed.method,
            f"{speed.load_gb_per_second:.1f}",
            f"{speed.save_gb_per_second:.1f}",
            "chosen" if speed.chosen else "",
        ]
        for speed in speeds
    ]
    return table(["page", "method", "load GB/s", "save GB/s", ""], rows, text=(1, 4))


def _report(findings: list[Finding]) -> Table:
    grid = Table(box=None, pad_edge=False, show_header=False)
    grid.add_column(width=4)
    grid.add_column(width=12, style="bold")
    grid.add_column(overflow="fold")
    for finding in findings:
        fixes = (paragraph(f"- {fix}", "cyan", indent=_INDENT, hang=2) for fix in finding.fix)
        detail = Group(paragraph(finding.detail, indent=_INDENT), *fixes)
        grid.add_row(Text(*_LABELS[finding.status]), finding.check, detail)
    return grid
