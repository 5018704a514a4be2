"""The docs list every flag, key and metric."""

import dataclasses
import re

import click
import pytest
from pages import DOCS

from shmcache._daemon.metrics import metrics_of
from shmcache._pool import stats
from shmcache.cli import main


def words_in_code(page):
    code = " ".join(re.findall(r"`([^`\n]+)`", (DOCS / page).read_text()))
    return set(re.findall(r"[\w-]+", code))


@pytest.mark.parametrize("name", main.list_commands(click.Context(main)))
def test_flags_are_listed(name):
    options = main.get_command(click.Context(main), name).params
    flags = {option.opts[0] for option in options if isinstance(option, click.Option)}
    assert flags <= words_in_code("reference/cli.md")


def test_keys_of_stats_are_listed():
    records = filter(dataclasses.is_dataclass, vars(stats).values())
    keys = {field.name for record in records for field in dataclasses.fields(record)}
    assert keys <= words_in_code("reference/metrics.md")


def test_metrics_are_listed(cache):
    names = {
        family.name.removeprefix("shmcache_") + ("_total" if family.type == "counter" else "")
        for family in metrics_of(cache.stats())
    }
    assert names <= words_in_code("reference/metrics.md")
