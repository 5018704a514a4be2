"""Each command's answer, and its message for bad usage."""

import json
import os
import shlex
import sys
from pathlib import Path

import pytest
from daemons import invoke, run_cli
from support import MIB, eventually

import shmcache
from shmcache._diagnostics.doctor import remove_ipc
from shmcache._pool.location import Location
from shmcache._sizing.model_config import tokens_in_pool
from shmcache.cli import main
from shmcache.cli.daemon import daemon


@pytest.mark.parametrize("command", ["stats", "check", "clear"])
def test_missing_pool_says_how_to_start_one(pool_name, command):
    result = invoke(command, env={"SHMCACHE_POOL": pool_name})
    assert result.exit_code == 1
    assert f"shmcache daemon --pool {pool_name}" in result.output


@pytest.mark.parametrize("command", ["stats", "check", "clear", "destroy", "doctor"])
def test_wrong_name_leads_to_the_pool_that_there_is(cache, pool_name, command):
    said = " ".join(invoke(command, "--pool", pool_name[:-1]).output.split())
    assert f"Did you mean --pool {pool_name}" in said
    assert not cache.replaced()


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("status", "Did you mean 'stats'?"),
        ("Doctor", "Did you mean 'doctor'?"),
        ("start --size 1GiB", "Did you mean 'daemon'?"),
        ("help", "Choose from daemon, stats,"),
        ("--pool mine stats", "Name a command first"),
        ("destroy mine", "A pool is named with --pool"),
        ("daemon 8GiB", "like --size 8GiB"),
    ],
)
def test_usual_slip_leads_to_the_fix(typed, hint):
    result = invoke(*typed.split())
    assert result.exit_code == 2
    assert hint in result.output


def test_help_cuts_no_summary_short():
    assert "..." not in invoke("--help").output.partition("Commands:")[2]


def test_check_answers_in_json_either_way(cache, pool_name):
    assert json.loads(invoke("check", "--pool", pool_name, "--json").output)["ok"] is True
    missing = invoke("check", "--pool", f"{pool_name}-not", "--json")
    assert missing.exit_code == 1
    assert json.JSONDecoder().raw_decode(missing.output)[0]["ok"] is False


def test_clear_empties_one_namespace_or_all(cache, pool_name):
    other = shmcache.attach(pool_name, namespace="model/1f2e")
    cache.put("key", b"value"), other.put("key", b"value")
    assert (
        "Did you mean 'model/1f2e'"
        in invoke("clear", "--pool", pool_name, "--namespace", "model").output
    )
    assert invoke("clear", "--pool", pool_name, "--namespace", "").exit_code == 2
    assert "key" in other
    assert "1 chunk," in invoke("clear", "--pool", pool_name, "--namespace", "model/1f2e").output
    assert ("key" in cache, "key" in other) == (True, False)
    assert invoke("clear", "--pool", pool_name).exit_code == 0
    assert "key" not in cache


def test_destroy_can_be_repeated_and_clients_finish(cache, pool_name):
    assert "removed the pool" in invoke("destroy", "--pool", pool_name).output
    again = invoke("destroy", "--pool", pool_name)
    assert again.exit_code == 0
    assert "nothing was removed" in again.output
    assert cache.put("key", b"value")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--size", "950"], "950MiB or 950GiB"),
        (["--size", "1,500GB"], "ambiguous"),
        (["--size", "120%"], "percentage"),
        (["--size", "%"], "percentage"),
        (["--pin-timeout", "0"], "above 0"),
        (["--pin-timeout", "nan"], "not a time"),
        (["--min-chunk", "64"], "no unit"),
        (["--min-chunk", "2GiB"], "to 1 GiB"),
        (["--metrics", "localhost"], "HOST:PORT"),
        (["--metrics", "70000"], "HOST:PORT"),
        (["--group", "no such group"], "no group"),
        (["--numa", "999"], "cannot use NUMA node 999"),
        (["--quota", "1GiB"], "NAMESPACE=SIZE"),
        (["--quota", "a=16"], "16MiB or 16GiB"),
        (["--quota", "a=1GiB", "--quota", "a=2GiB"], "twice"),
        (["--disk", "folder"], "--disk-size"),
        (["--remote", "ftp://:hunter2@127.0.0.1"], "remote URL"),
        (["--pool", ""], "name must be"),
    ],
)
def test_bad_flag_is_a_usage_error_that_names_the_cause(monkeypatch, flags, cause):
    monkeypatch.setattr("shmcache._daemon.main.Daemon.run", lambda self: pytest.fail("it started"))
    result = invoke("daemon", "--size", "16MiB", *flags)
    assert result.exit_code == 2
    assert cause in result.output
    assert "hunter2" not in result.output


def test_bad_variable_is_named():
    assert "$SHMCACHE_SIZE" in invoke("daemon", env={"SHMCACHE_SIZE": "lots"}).output


@pytest.mark.parametrize(
    ("typed", "address"),
    [
        ("9464", "127.0.0.1"),
        (":9464", "127.0.0.1"),
        ("0.0.0.0:9464", "0.0.0.0"),
        ("[::]:9464", "::"),
    ],
)
def test_metrics_address_is_loopback_unless_a_host_is_given(typed, address):
    context = daemon.make_context("daemon", ["--size", "1GiB", "--metrics", typed])
    assert context.params["metrics"] == (address, 9464)


def test_size_gives_bytes_per_token_and_tokens_per_pool(tmp_path, cache, pool_name):
    config = {"num_hidden_layers": 32, "num_attention_heads": 32, "hidden_size": 4096}
    config |= {"num_key_value_heads": 8, "torch_dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert "131,072 bytes per token" in invoke("size", tmp_path).output
    flags = ("--json", "--kv-dtype", "fp8", "--pool", pool_name)
    report = json.loads(invoke("size", tmp_path, *flags).output)
    assert report["bytes_per_token"] == 65536
    assert report["pools"][0] == {"size_bytes": 64 * MIB, "tokens": 3 * 256}
    assert "smaller than one chunk" in invoke("size", tmp_path, "--size", "16MiB").output
    assert invoke("size", tmp_path / "absent.json").exit_code == 1


@pytest.mark.parametrize("name", ["size", "replay"])
def test_kv_dtype_takes_vllms_word_for_the_default(name):
    command = main.get_command(None, name)
    with command.make_context(name, [__file__, "--kv-dtype", "auto"]) as context:
        assert context.params["kv_dtype"] is None


@pytest.mark.parametrize("size", [16 * MIB, 512 * MIB])
def test_pool_holds_the_tokens_that_size_promises(pool_name, size):
    promised = tokens_in_pool(size, 1000, 256) // 256
    with shmcache.create(pool_name, size=size) as cache:
        for number in range(promised):
            cache.reserve(f"{number}", 256_000).commit()
        assert cache.stats().chunks == promised
        assert cache.stats().bytes.free < 6 * MIB


def findings(*flags):
    result = invoke("doctor", "--json", *flags)
    report = json.loads(result.output)
    assert result.exit_code == (0 if report["ok"] else 1)
    assert all(check["fix"] for check in report["checks"] if check["status"] != "ok")
    return {check["check"]: check for check in report["checks"]}


def test_doctor_checks_everything_and_changes_nothing(pool_name):
    found = findings("--pool", pool_name, "--size", "16MiB")
    expected = {"file system", "memory", "cgroup", "huge pages", "page tables", "permissions"}
    assert expected | {"RemoveIPC"} <= set(found)
    assert not any(check["status"] == "failure" for check in found.values())
    assert Location.of(pool_name).look() is None
    assert findings("--pool", pool_name, "--size", "4TiB")["memory"]["status"] == "failure"
    assert findings("--pool", "/absent/pool")["file system"]["status"] == "failure"


def test_doctor_warns_until_there_is_a_pool_with_a_client(pool_name):
    absent = findings("--pool", pool_name)["pool"]
    assert absent["status"] == "warning"
    assert f"shmcache daemon --pool {pool_name}" in absent["fix"][0]
    with shmcache.create(pool_name, size="16MiB"):
        assert findings("--pool", pool_name)["clients"]["status"] == "ok"
    assert findings("--pool", pool_name)["clients"]["status"] == "warning"


def test_doctor_names_a_leaking_client_but_not_one_within_its_timeout(cache, pool_name):
    leaker = shmcache.attach(pool_name, name="leaker")
    cache.put("key", b"value")
    with leaker.pin("key"):
        assert findings("--pool", pool_name)["leaks"]["status"] == "ok"
    cache.put("other", b"value")
    with leaker.pin("other", timeout=0.01):
        eventually(lambda: not cache.stats().bytes.pinned)
        assert "'leaker'" in findings("--pool", pool_name)["leaks"]["detail"]


def test_doctor_warns_of_a_pool_that_everyone_may_write(cache, pool_name):
    os.chmod(Location.of(pool_name).path, 0o666)
    assert findings("--pool", pool_name)["permissions"]["status"] == "warning"


@pytest.mark.parametrize(
    ("uid", "files", "status"),
    [
        (61001, {}, "warning"),
        (61001, {"etc/systemd/logind.conf": "[Login]\n#RemoveIPC=no\n"}, "warning"),
        (61001, {"etc/systemd/logind.conf": "[Login]\nRemoveIPC = no\n"}, "ok"),
        (61001, {"var/lib/systemd/linger/61001": ""}, "ok"),
        (999, {}, "ok"),
        (
            61001,
            {
                "etc/systemd/logind.conf": "RemoveIPC=no",
                "usr/lib/systemd/logind.conf.d/9.conf": "RemoveIPC=yes",
            },
            "warning",
        ),
    ],
)
def test_doctor_knows_when_logind_will_remove_the_pool(tmp_path, uid, files, status):
    for name, text in {"run/systemd/system/any": "", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert remove_ipc(Location.of("default"), uid, tmp_path).status == status


def test_doctor_gpu_without_torch_says_where_to_run_it(pool_name, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "shmcache._diagnostics.gpu", raising=False)
    assert "needs torch" in findings("--pool", pool_name, "--gpu")["gpu"]["detail"]


@pytest.mark.parametrize("command", ["daemon --size 16MiB --rm", "doctor"])
def test_bad_copy_threads_is_a_usage_error_and_makes_no_pool(pool_name, command):
    done = run_cli(*command.split(), "--pool", pool_name, env={"SHMCACHE_COPY_THREADS": "0"})
    assert done.returncode == 2
    assert "SHMCACHE_COPY_THREADS must be a number from 1 to 64" in done.stderr
    assert Location.of(pool_name).look() is None


def test_clear_of_an_unknown_name_warns_each_time_and_takes_no_slot(cache, pool_name):
    for _ in range(2):
        said = invoke("clear", "--pool", pool_name, "--namespace", "typo").output
        assert "no such namespace" in said
    assert [namespace.name for namespace in cache.stats().namespaces] == ["default"]


def test_empty_file_is_removed_only_if_its_name_is_ours(pool_name, tmp_path):
    foreign, ours = tmp_path / "empty", Path(Location.of(pool_name).path)
    foreign.touch(), ours.touch()
    refused = invoke("destroy", "--pool", foreign)
    assert (refused.exit_code, "left alone" in refused.output) == (1, True)
    with pytest.raises(shmcache.NotEnoughMemory):
        shmcache.create(foreign, size="4TiB")
    assert foreign.read_bytes() == b""
    assert invoke("destroy", "--pool", pool_name).exit_code == 0
    assert not ours.exists()


def test_the_command_that_removes_a_damaged_pool_can_be_pasted(tmp_path):
    path = tmp_path / "a pool"
    shmcache.create(path, size="16MiB").close()
    os.truncate(path, 8 << 20)
    with pytest.raises(shmcache.PoolInvalid, match="is damaged") as error:
        shmcache.attach(path)
    assert shlex.split(str(error.value).rpartition(": ")[2])[2:] == ["--pool", str(path)]
