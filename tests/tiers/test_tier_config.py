"""Bad settings are refused with the cause, and never with the password."""

import pytest

from shmcache._tiers import TierConfig
from shmcache.cli.daemon import daemon

GIB = 1 << 30


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (("/kv", None, None), "go together"),
        ((None, GIB, None), "go together"),
        (("", GIB, None), "must name a directory"),
        (("/kv", 500, None), "at least 1 MiB"),
        ((["/a", "/b"], [GIB, 500], None), "at least 1 MiB"),
        ((["/a", "/b", "/c"], [GIB, GIB], None), "2 of --disk-size, but 3 of --disk"),
        ((["/a", "/b/../a/"], GIB, None), "twice"),
        ((["/a", " "], GIB, None), "must name a directory"),
        (([f"/{n:0200}" for n in range(21)], GIB, None), "under 4096 bytes"),
    ],
)
def test_bad_disk_is_refused(settings, cause):
    with pytest.raises(ValueError, match=cause):
        TierConfig(*settings)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("", "must start with"),
        ("hunter2@host:6379", "must start with"),
        ("http://:hunter2@host", "must start with"),
        ("valkey://:hunter2@", "malformed"),
        ("valkey://:hunter2@host/zero", "malformed"),
        ("valkey://:hunter2@host:0", "malformed"),
        ("valkey://:hunter2@host:99999", "bad host or port"),
        ("valkey://user:hunter2/x@host", "percent-encode"),
        ("valkey://user:1#hunter2@host", "percent-encode"),
        ("valkey://user:1?hunter2@host", "unknown or repeated"),
        ("valkey://:[hunter2@host", "percent-encode"),
        ("unix://:a/hunter2@/run/socket", "percent-encode"),
        ("valkey://hunter2@host", "no password"),
        ("valkey://host?password=hunter2", "takes expiry, prefix"),
        ("valkey://host?expiry=1&expiry=2", "repeated"),
        ("valkey://host?expiry=0", "above 0"),
        ("valkey://host?expiry=soon", "whole seconds"),
        ("valkey://host?prefix={a}", "prefix must be"),
        ("valkey://host?cluster=maybe", "true or false"),
        ("unix:///run/socket?cluster=true", "over TCP"),
        ("valkey://host?password_file=/dev/zero", "over 64 KiB"),
        ("valkey://host?ssl_ca_certs=/dev/null", "valkeys://"),
        ("valkeys://host?ssl_keyfile=/dev/null", "needs ssl_certfile"),
        ("valkeys://host?ssl_ca_certs=/no/such", "cannot read ssl_ca_certs"),
        ("valkeys://host?ssl_ca_certs=/dev/zero", "not a regular file"),
        ("valkey://host?password_file=/dev/null", "one line"),
        ("valkey://:hunter2@host?password_file=/dev/null", "Give one"),
    ],
)
def test_bad_url_is_refused_without_its_password(url, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        TierConfig(remote=url)
    assert "hunter2" not in str(refusal.value)


def test_url_is_read_as_people_write_it():
    url = TierConfig(remote=" REDISS://kv:p%40ss@[::1]:7000/2?Expiry=30M&cluster=No\n").url
    assert str(url) == "rediss://[::1]:7000/2"
    assert (url.username, url.password, url.tls) == ("kv", "p@ss", True)
    assert (url.expiry, url.cluster) == (1800, False)
    assert str(TierConfig(remote="valkey://cache/").url) == "valkey://cache:6379"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["", "\n", "\r\n \r\n"])
def test_password_file_is_read_as_editors_save_it(tmp_path, encoding, ending):
    (tmp_path / "password").write_bytes(f"pä ss{ending}".encode(encoding))
    url = TierConfig(remote=f"valkey://host?password_file={tmp_path}/password").url
    assert url.password == "pä ss"


def test_disk_that_is_memory_counts_in_full():
    in_memory = TierConfig("/dev/shm/not/made/yet", GIB).memory_bytes
    assert in_memory == TierConfig("/proc/kv", GIB).memory_bytes + GIB


def test_memory_bound_is_nothing_without_tiers_and_grows_slowly_with_the_disk():
    assert TierConfig().memory_bytes == 0
    small, large = (TierConfig("/proc/kv", size).memory_bytes for size in (GIB, 1024 * GIB))
    assert small < large < 2 * GIB


def test_threads_and_their_memory_follow_the_cores():
    few, many = (TierConfig("/proc/kv", GIB, "valkey://host", cores=cores) for cores in (2, 24))
    assert (few.drive_threads, few.senders) == (8, 3)
    assert (many.drive_threads, many.senders) == (24, 16)
    assert few.memory_bytes < many.memory_bytes


@pytest.mark.parametrize(
    ("disk", "size", "drives"),
    [
        ("/mnt/my kv:1", "1 GiB", (("/mnt/my kv:1",), (GIB,))),
        ("/a:/b:~/c", "1GiB:2GiB:3 GiB", (("/a", "/b", "~/c"), (GIB, 2 * GIB, 3 * GIB))),
    ],
)
def test_variables_name_several_drives_as_path_does(monkeypatch, disk, size, drives):
    monkeypatch.setenv("SHMCACHE_DISK", disk)
    monkeypatch.setenv("SHMCACHE_DISK_SIZE", size)
    options = daemon.make_context("daemon", ["--size", "1GiB"]).params
    assert (options["disk"], options["disk_size"]) == drives
