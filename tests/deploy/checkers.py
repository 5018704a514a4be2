"""deploy/ under its ecosystems' own checkers. `make check-deploy` installs them and runs this."""

import json
import re
import subprocess
import sys
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
from daemons import Daemon
from support import MIB, as_engine, eventually

import shmcache

DEPLOY = Path(__file__).parents[2] / "deploy"
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_dockerfile_passes_hadolint():
    assert not run("hadolint", DEPLOY / "Dockerfile")


def test_unit_passes_systemd_analyze(tmp_path):
    unit = (DEPLOY / "systemd/shmcache.service").read_text()
    installed_here = unit.replace("/opt/shmcache/bin", str(Path(sys.executable).parent))
    (tmp_path / "shmcache.service").write_text(installed_here)
    units = [tmp_path / "shmcache.service", DEPLOY / "systemd/shmcache.slice"]
    assert "shmcache" not in run("systemd-analyze", "verify", *units)
    (tmp_path / "etc").mkdir()
    users = DEPLOY / "systemd/shmcache.sysusers"
    assert "shmcache" in run("systemd-sysusers", "--dry-run", f"--root={tmp_path}", users)


def test_alerts_fire_for_a_sick_pool_and_not_for_a_healthy_one():
    assert "SUCCESS" in run("promtool", "check", "rules", DEPLOY / "prometheus/alerts.yaml")
    assert "SUCCESS" in run("promtool", "test", "rules", DEPLOY / "prometheus/alerts-test.yaml")


@pytest.fixture
def daemon(pool_name, tmp_path):
    flags = ("--metrics", "0", "--disk", tmp_path / "disk", "--disk-size", "8MiB")
    with Daemon(pool_name, *flags) as daemon, shmcache.attach(pool_name) as cache:
        for number in range(100):
            cache.put(f"{number}", bytes(MIB))
        as_engine(cache).report_request(missed=10, served=5)
        yield daemon


def test_metrics_pass_promtool(daemon):
    metrics = daemon.get("/metrics")[1]
    assert not run("promtool", "check", "metrics", input=metrics)


@pytest.fixture
def query(daemon, tmp_path):
    """Asks a real Prometheus that scrapes the daemon."""
    target = {"targets": [daemon.url.removeprefix("http://")]}
    job = {"job_name": "shmcache", "scrape_interval": "500ms", "static_configs": [target]}
    (tmp_path / "config").write_text(json.dumps({"scrape_configs": [job]}))
    flags = [f"--config.file={tmp_path}/config", f"--storage.tsdb.path={tmp_path}/data"]
    log = tmp_path / "log"
    with log.open("w") as file:
        server = subprocess.Popen(
            ["prometheus", *flags, "--web.listen-address=127.0.0.1:0"], stderr=file
        )

    def ask(expression):
        address = re.search(r"Listening on.*?(127\.0\.0\.1:\d+)", log.read_text())[1]
        url = f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}"
        return json.load(LOOPBACK.open(url))["data"]["result"]

    try:
        eventually(lambda: "Server is ready" in log.read_text(), 60)
        yield ask
    finally:
        server.kill()
        server.wait()


def test_every_query_of_the_dashboard_draws_something(query):
    eventually(lambda: query("rate(shmcache_stores_total[1m])"), 60)
    for panel in json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            series = query(re.sub(r"\$__\w+", "1m", target["expr"].replace("$instance", ".+")))
            assert series, panel["title"]
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) == set(series[0]["metric"])
