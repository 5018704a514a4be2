"""The docs list every flag, key and metric, each in its place, and no others."""

import dataclasses
import re
import typing

import click
import pytest
from pages import DOCS

from shmcache._daemon.metrics import metrics_of
from shmcache._pool import stats
from shmcache.cli import main


def sections(page):
    """The text before the first heading of the second level, and under each, by that heading."""
    first, *rest = re.split(r"^## (.*)\n", (DOCS / page).read_text(), flags=re.MULTILINE)
    return {"": first, **dict(zip(rest[::2], rest[1::2], strict=True))}


def words_in_code(text):
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`\n]+)`", text))))


def rows(text, heading):
    """The table whose first column has this heading: each name in that column, and its row."""
    table = re.search(rf"^\| {heading} \|.*\n.*\n((?:\|.*\n)+)", text, flags=re.MULTILINE)
    lines = table[1].splitlines() if table else []
    return {name: line for line in lines for name in words_in_code(line.split(" | ")[0])}


@pytest.mark.parametrize("name", main.list_commands(click.Context(main)))
def test_each_command_has_its_flags_in_its_own_section(name):
    page = sections("reference/cli.md")
    (section,) = [text for heading, text in page.items() if name in re.findall(r"\w+", heading)]
    options = main.get_command(click.Context(main), name).params
    flags = {flag for option in options for flag in option.opts if flag.startswith("--")}
    (takers_of_json,) = re.findall(r".* take `--json`", page[""])
    assert ("--json" in flags) == (name in words_in_code(takers_of_json))
    if table := {word for word in rows(section, "flag") if word.startswith("--")}:
        assert flags - {"--pool", "--json"} == table
    else:
        assert flags - {"--pool", "--json"} <= words_in_code(section)


def test_each_key_of_stats_has_a_row_that_lists_its_parts():
    section = sections("reference/metrics.md")["The keys of `stats --json`"]
    table, types = rows(section, "key"), typing.get_type_hints(stats.Stats)
    assert set(table) == set(types) - {"lookup_hits", "lookup_misses", "read_hits", "read_misses"}
    for key, kind in types.items():
        record = next(iter(typing.get_args(kind)), kind)
        if dataclasses.is_dataclass(record):
            listed = rows(section, "key of a tier") if key == "tiers" else words_in_code(table[key])
            assert {field.name for field in dataclasses.fields(record)} <= set(listed), key


def test_each_metric_has_a_row_that_lists_its_labels(cache):
    table = rows(sections("reference/metrics.md")["The daemon's metrics"], "metric")
    labels = {
        family.name.removeprefix("shmcache_") + ("_total" if family.type == "counter" else ""): {
            label for sample in family.samples for label in sample.labels if label != "le"
        }
        for family in metrics_of(cache.stats())
    }
    assert set(table) == set(labels)
    for name, expected in labels.items():
        assert expected <= words_in_code(table[name].partition(" | ")[2]), name
