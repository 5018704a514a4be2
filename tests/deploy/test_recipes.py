"""The recipes' commands parse, and the metrics that they name exist."""

import json
import re
import shlex
from pathlib import Path

import pytest

from shmcache._daemon.metrics import metrics_of
from shmcache.cli.daemon import daemon

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def test_unit_and_image_start_a_daemon(monkeypatch):
    unit = dict(re.findall(r"(?m)^(\w+)=(.*)", (DEPLOY / "systemd/shmcache.service").read_text()))
    variables = dict(pair.split("=") for pair in shlex.split(unit["Environment"]))
    assert set(variables) <= {option.envvar for option in daemon.params}
    assert variables.pop("SHMCACHE_GROUP") == unit["Group"]
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    image = json.loads(re.search(r"(?m)^CMD (.*)", (DEPLOY / "Dockerfile").read_text())[1])
    for command, *flags in (shlex.split(unit["ExecStart"])[1:], image):
        assert command == daemon.name
        assert daemon.make_context(command, flags).params["size"] == 64 << 30


@pytest.mark.parametrize("file", ["deploy/grafana/dashboard.json", "deploy/prometheus/alerts.yaml"])
def test_metrics_that_are_named_exist(cache, file):
    endings = {"gauge": "", "counter": "_total", "histogram": "_bucket"}
    served = {family.name + endings[family.type] for family in metrics_of(cache.stats())}
    named = set(re.findall(r"shmcache_\w+", (ROOT / file).read_text()))
    assert named
    assert named <= served
