"""The chart's values, rendered by real helm and read by the daemon's own parser."""

import json
from urllib.parse import parse_qsl, urlsplit

import pytest
import yaml
from helm_chart import CHART, container_of, helm, of_kind, pods, render

import shmcache
from shmcache._pool import limits
from shmcache._tiers import TierConfig
from shmcache._util.sizes import GIB, MIB, parse_size
from shmcache.cli.daemon import daemon

ENGINES = {"vllm": {"model": "Qwen/Qwen3-8B"}}
ROUTED = ENGINES | {"router": {"mode": "kv-aware", "image": "router"}}
DRIVES = {"disk": {"size": "4TB", "hostPaths": ["/mnt/a", "/mnt/b/"]}}
REMOTE = {"remote": {"url": "valkey://valkey"}}


def daemon_of(values, address="192.0.2.1"):
    """The daemon's pod, its container, and the settings that its flags give."""
    pod = pods(render(values))["vllm" if values.get("scope") == "pod" else "daemon"]
    container = container_of(pod, "shmcache")
    command, *flags = (word.replace("$(POD_IP)", address) for word in container["args"])
    assert command == daemon.name
    return pod, container, daemon.make_context(command, flags).params


def test_the_chart_passes_lint_and_has_the_version_of_the_package():
    done = helm("lint", "--strict", CHART, values=ROUTED | DRIVES | REMOTE)
    assert done.returncode == 0, done.stdout + done.stderr
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == shmcache.__version__


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"size": "16Mi"},
        {"size": "1.5 TB"} | REMOTE,
        {"size": "4tib"} | DRIVES | REMOTE,
        {"size": "100g", "scope": "pod", "disk": {"size": "8GiB"}} | ENGINES,
    ],
    ids=lambda values: values.get("size", "default"),
)
def test_the_memory_request_covers_the_daemon_on_any_node_and_little_more(values):
    _, container, given = daemon_of(values)
    assert given["size"] == parse_size(values.get("size", "64GiB"))
    tiers = TierConfig(given["disk"], given["disk_size"], given["remote"], cores=1024)
    needed = given["size"] + limits.kernel_cost(given["size"]) + tiers.memory_bytes
    resources = container["resources"]
    assert resources["requests"]["memory"] == resources["limits"]["memory"]
    spare = parse_size(resources["limits"]["memory"]) - needed
    assert 2 * limits.DAEMON_BYTES <= spare <= 300 * MIB


@pytest.mark.parametrize("address", ["192.0.2.1", "2001:db8::1"])
def test_the_daemon_listens_where_it_is_probed(address):
    _, container, given = daemon_of({}, address)
    assert given["metrics"] == (address, container["ports"][0]["containerPort"])


@pytest.mark.parametrize(
    "blanks",
    [
        dict.fromkeys(["disk", "remote", "tenants", "quotas", "monitoring", "router"]),
        {"pool": {"namespaces": None}, "remote": {"url": None}, "router": {"mode": None}},
        {"vllm": ENGINES["vllm"] | dict.fromkeys(["args", "env", "volumes", "volumeMounts"])},
    ],
)
def test_a_key_with_nothing_under_it_means_none(blanks):
    assert render(ENGINES | blanks) == render(ENGINES)


@pytest.mark.parametrize("age", ["24h", "1 day", "23 Hours 60 min"])
def test_limits_reach_the_daemon(age):
    values = {"tenants": {"quota": "8Gi", "maxAge": age}, "quotas": {"Qwen/*": "16 GiB"}}
    _, _, given = daemon_of(values | {"daemon": {"args": ["--min-chunk", "1MiB"]}})
    assert (given["tenant_quota"], given["max_age"]) == (8 * GIB, 86400)
    assert (given["quota"], given["min_chunk"]) == ((("Qwen/*", 16 * GIB),), MIB)


def test_labels_and_variables_are_text_as_it_was_typed():
    typed, texts = {"a": None, "b": 20261231, "c": False}, {"a": "", "b": "20261231", "c": "false"}
    variables = [{"name": name, "value": value} for name, value in typed.items()]
    pod = pods(render({"nodeSelector": typed, "vllm": {"model": "m", "env": variables}}))["vllm"]
    assert pod["nodeSelector"] == texts
    assert {each["name"]: each["value"] for each in container_of(pod, "vllm")["env"][-3:]} == texts


def test_the_remote_tier_reads_its_secrets_from_files():
    secrets = {"passwordSecret": "1", "caSecret": "two", "clientSecret": "three"}
    url = "valkeys://kv@valkey:6380?prefix=fleet"
    pod, container, given = daemon_of({"remote": {"url": url} | secrets})
    assert given["remote"].startswith(url + "&")
    names = {v["name"]: v["secret"]["secretName"] for v in pod["volumes"] if "secret" in v}
    mounted = {m["mountPath"]: names.get(m["name"]) for m in container["volumeMounts"]}
    _, *files = parse_qsl(urlsplit(given["remote"]).query)
    assert {
        key: (mounted[path.rpartition("/")[0]], path.split("/")[-1]) for key, path in files
    } == {
        "password_file": ("1", "password"),
        "ssl_ca_certs": ("two", "ca.crt"),
        "ssl_certfile": ("three", "tls.crt"),
        "ssl_keyfile": ("three", "tls.key"),
    }


def test_each_release_sees_only_folders_of_its_own_on_the_node():
    def folders(*release):
        volumes = of_kind("PersistentVolume", render(DRIVES, *release))
        return sorted(volume["spec"]["hostPath"]["path"] for volume in volumes)

    assert folders() == [f"{place}/shmcache_default" for place in ("/dev/shm", "/mnt/a", "/mnt/b")]
    releases = [("a-b", "c"), ("a", "b-c"), ("a", "c"), ("x" * 52 + "1", "c"), ("x" * 53, "c")]
    assert len({folders(*release)[0] for release in releases}) == len(releases)


def test_only_the_router_may_read_the_events():
    objects = render(ROUTED)
    (policy,) = (item["spec"] for item in of_kind("NetworkPolicy", objects))
    (engines,), (router,) = of_kind("StatefulSet", objects), of_kind("Deployment", objects)
    assert policy["podSelector"] == engines["spec"]["selector"]
    assert "tcp://*:5557" in str(pods(objects)["vllm"]["containers"][0]["args"])
    (rule,) = (r for r in policy["ingress"] if {"port": 5557} in r["ports"])
    assert rule["from"] == [{"podSelector": router["spec"]["selector"]}]


def test_the_users_variables_join_the_engines():
    token = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}
    theirs = [token, {"name": "PYTHONPATH", "value": "/app"}, {"name": "HOME", "value": "/data"}]
    vllm = {"model": "m", "env": theirs, "args": ["--max-model-len", 1048576]}
    engine = container_of(pods(render({"vllm": vllm}))["vllm"], "vllm")
    assert sorted((each["name"], each.get("value")) for each in engine["env"]) == [
        ("HF_TOKEN", None),
        ("HOME", "/data"),
        ("PYTHONPATH", "/shmcache/bundle:/app"),
        ("SHMCACHE_POOL", "/pool/shmcache.default"),
        ("SHMCACHE_VLLM", "1"),
        ("USER", "vllm"),
    ]
    assert token in engine["env"]
    assert engine["args"][-2:] == ["--max-model-len", "1048576"]


def test_monitoring_has_the_alerts_and_the_dashboard_and_finds_the_daemons():
    switches = dict.fromkeys(["podMonitor", "alerts", "dashboard"], True)
    objects = render({"monitoring": switches | {"labels": {"release": "prometheus"}}})
    kinds = ("PodMonitor", "PrometheusRule", "ConfigMap", "DaemonSet")
    (monitor,), (rule,), (board,), (daemons,) = (of_kind(kind, objects) for kind in kinds)
    deploy = CHART.parents[1]
    assert rule["spec"] == yaml.safe_load((deploy / "prometheus/alerts.yaml").read_text())
    dashboard = json.loads((deploy / "grafana/dashboard.json").read_text())
    assert json.loads(board["data"]["shmcache.json"]) == dashboard
    assert board["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert monitor["spec"]["selector"] == daemons["spec"]["selector"]
    assert {item["metadata"]["labels"]["release"] for item in (monitor, rule)} == {"prometheus"}


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"image": {}}, "Set image.repository"),
        ({"image": {"repository": "host:5000/shmcache:0.2.0"}}, "in image.tag"),
        ({"size": 64}, 'size is "64", which is not a size with a unit'),
        ({"size": "auto"}, "not a size with a unit"),
        ({"size": "5TiB"}, "from 16MiB to 4TiB"),
        ({"sise": "1GiB"}, "sise"),
        ({"tenants": {"quota": "lots"}}, "tenants.quota is"),
        ({"tenants": {"maxAge": 24}}, "not a time with a unit"),
        ({"disk": {"size": "1TB"}}, "needs disk.hostPaths"),
        ({"disk": {"hostPaths": ["/mnt"]}}, "needs disk.size"),
        ({"disk": {"size": "1TB", "hostPaths": ["mnt"]}}, "hostPaths"),
        ({"scope": "pod"}, "Set vllm.model"),
        ({"scope": "pod"} | ENGINES | DRIVES, "need scope=node"),
        ({"remote": {"url": "valkey://:secret@valkey"}}, "Use remote.passwordSecret"),
        ({"remote": {"url": "valkey://valkey?password=secret"}}, "Use remote.passwordSecret"),
        ({"remote": {"url": "valkey://secret@valkey"}}, "Use remote.passwordSecret"),
        ({"remote": {"url": "kv:secret@valkey:6379"}}, "must start with valkey://"),
        ({"remote": {"url": "valkey://valkey", "caSecret": "ca"}}, "start with valkeys://"),
        ({"remote": {"caSecret": "ca"}}, "need remote.url"),
        ({"scope": None}, "scope is blank"),
        ({"daemon": None}, "daemon is blank"),
        ({"pool": {"keep": None}}, "pool.keep is blank"),
        ({"pool": {"hostPath": None}}, "pool.hostPath is blank"),
        ({"vllm": {"model": "m", "host": ""}}, "vllm.host is blank"),
        ({"vllm": {"model": "m", "args": ["--port", 8080]}}, "vllm.args has --port,"),
        (ROUTED | {"vllm": {"model": "m", "args": ["--block-size=16"]}}, "has --block-size,"),
        ({"daemon": {"args": ["--size=1TiB"]}}, "daemon.args has --size"),
        ({"router": {"mode": "kv-aware"}} | ENGINES, "Set router.image"),
        (ROUTED | {"vllm": {"model": "m", "host": "::"}}, "only on IPv4"),
    ],
)
def test_bad_values_are_refused_with_their_cause(values, cause):
    done = helm("template", CHART, values=values)
    assert done.returncode
    assert cause in done.stderr
    assert "secret@" not in done.stderr
