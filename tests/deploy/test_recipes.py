"""The recipes' commands parse, their memory adds up, and the metrics that they name exist."""

import json
import re
import shlex
from pathlib import Path

import pytest
import yaml

from shmcache._daemon.metrics import metrics_of
from shmcache._pool import limits
from shmcache._util.sizes import parse_size
from shmcache.cli.daemon import daemon

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def pod_of(name):
    return yaml.safe_load((DEPLOY / "kubernetes" / name).read_text())["spec"]["template"]["spec"]


def container_of(pod, name):
    return next(c for c in pod["containers"] + pod.get("initContainers", []) if c["name"] == name)


def pool_of(pod, container):
    """The volume that holds the container's pool, and the file's name in it."""
    path = Path(next(v["value"] for v in container["env"] if v["name"] == "SHMCACHE_POOL"))
    mount = next(m for m in container["volumeMounts"] if Path(m["mountPath"]) == path.parent)
    return next(v for v in pod["volumes"] if v["name"] == mount["name"]), path.name


@pytest.mark.parametrize(
    ("ours", "theirs"), [("daemonset.yaml", "vllm.yaml"), ("one-pod.yaml", "one-pod.yaml")]
)
def test_daemon_fits_its_pod_and_the_engine_reaches_its_pool(ours, theirs):
    pod, engine_pod = pod_of(ours), pod_of(theirs)
    container, engine = container_of(pod, "shmcache"), container_of(engine_pod, "vllm")
    command, *flags = container["args"]
    assert command == daemon.name
    given = daemon.make_context(command, flags).params
    needed = given["size"] + limits.kernel_cost(given["size"]) + 2 * limits.DAEMON_BYTES
    assert needed <= parse_size(container["resources"]["limits"]["memory"])
    assert given["metrics"] == ("0.0.0.0", container["ports"][0]["containerPort"])

    assert pool_of(pod, container) == pool_of(engine_pod, engine)
    user, engine_user = pod["securityContext"], engine_pod["securityContext"]
    if user["runAsUser"] != engine_user["runAsUser"]:
        assert given["group"] == user["runAsGroup"]
        assert given["group"] in engine_user["supplementalGroups"]
    assert {"name": "SHMCACHE_VLLM", "value": "1"} in engine["env"]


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
