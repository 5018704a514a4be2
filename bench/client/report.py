"""A run's results as Markdown tables and as JSON."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict

from bench.client.results import Results
from bench.client.settings import Settings
from bench.client.targets import judge
from bench.client.timing import Figure


def number(value: float) -> str:
    """Three digits, and no exponent."""
    return f"{float(f'{value:.3g}'):,.10g}"


def _markdown(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    head, *body = (" | ".join(map(str.ljust, row, widths)) for row in rows)
    rule = " | ".join("-" * width for width in widths)
    return "\n".join(f"| {line} |" for line in [head, rule, *body])


def _cell(figure: Figure | None, with_unit: bool) -> str:
    if figure is None:
        return ""
    text = number(figure.median) + (f" {figure.unit}" if with_unit else "")
    return text + (f" ({number(figure.p99_us)})" if figure.p99_us else "")


def table(title: str, figures: Sequence[Figure]) -> str:
    subjects = list(dict.fromkeys(figure.subject for figure in figures))
    rows = [["operation", *subjects]]
    for operation in dict.fromkeys(figure.operation for figure in figures):
        row = {figure.subject: figure for figure in figures if figure.operation == operation}
        units = {figure.unit for figure in row.values()}
        label = operation.split(": ")[-1] + (f" ({min(units)})" if len(units) == 1 else "")
        rows.append([label, *(_cell(row.get(subject), len(units) > 1) for subject in subjects)])
    note = "In brackets: the p99 of one call, in µs.\n\n" * any(each.p99_us for each in figures)
    return f"## {title}\n\n{note}{_markdown(rows)}\n"


def summary(results: Results) -> str:
    rows = [["operation", "against", "wanted", "times as fast", ""]]
    for verdict in judge(results):
        factors = number(verdict.wanted), number(verdict.reached)
        outcome = "met" if verdict.met else "MISSED"
        rows.append([verdict.operation, verdict.against, *factors, outcome])
    lines = ["## Targets", "", _markdown(rows), ""] if rows[1:] else []
    lines += [f"Skipped {name}: {reason}." for name, reason in results.skipped.items()]
    for title, facts in ("Versions", results.versions), ("Machine", results.machine):
        if facts:
            lines.append(f"{title}: " + ", ".join(f"{name} {fact}" for name, fact in facts.items()))
    return "\n".join(lines) + "\n"


def as_json(results: Results, settings: Settings) -> str:
    targets = [asdict(verdict) | {"met": verdict.met} for verdict in judge(results)]
    head = {"version": 1, "working_set_bytes": settings.working_set, "rounds": settings.rounds}
    return json.dumps(head | asdict(results) | {"targets": targets}, indent=1) + "\n"
