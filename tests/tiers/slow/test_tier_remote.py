"""A server that is stopped, killed, full or damaged costs misses, and is used again unaided."""

import contextlib
import itertools
import logging
import socket
import threading
import time
import tracemalloc
from functools import partial

import pytest
from tier_nodes import KIB, MIB, DaemonNode, noise, prefix, recovers
from tier_servers import add_documented_user, certificate, eventually, free_port

from shmcache._pool.tier.chunks import Loader
from shmcache._tiers.remote import connection
from shmcache._tiers.remote.client import RemoteClient
from shmcache._tiers.remote.credentials import Credentials
from shmcache._tiers.remote.stream import ValueStream
from shmcache._tiers.remote.url import RemoteUrl

PASSWORD = "s3cr/et p@ss#word"
ENCODED = "s3cr%2Fet%20p%40ss%23word"


def test_killed_server_is_a_counted_miss_and_gets_the_backlog_when_it_returns(boot, serve):
    server = serve()
    writer, reader = boot(remote=server.url), boot(remote=server.url)
    keys, values = prefix(1, 6)
    writer.store(keys[:3], values[:3])
    server.kill()
    assert reader.fetch(keys, values) == 0
    assert reader.tier("remote")["misses"] == 6
    assert reader.tier("remote")["errors"] > 0
    eventually(lambda: writer.tier("remote")["errors"])
    writer.cache.put_prefix(keys, values)
    assert writer.tier("remote")["backlog"] == 3

    server.start()
    # The head was stored in the pool before the server lost it, and is sent again all the same.
    eventually(lambda: reader.fetch(keys, values) == 6)


def test_frozen_server_holds_up_neither_stores_nor_the_disk_nor_a_stop(boot, serve, tmp_path):
    server = serve()
    node, reader = boot(remote=server.url, disk=tmp_path / "disk"), boot(remote=server.url)
    on_disk = prefix(1)
    node.store(*on_disk)
    node.reboot()
    server.freeze()
    assert node.cache.put_prefix(*prefix(2, 8, MIB)) == 8
    began = time.monotonic()
    reader._running.stop(0.2)
    assert time.monotonic() - began < 5
    assert node.fetch(*on_disk) == 4
    assert node.fetch(*prefix(3)) == 0
    assert node.tier("remote")["errors"] > 0
    eventually(lambda: node.cache.stats().as_dict()["bytes"]["pinned"] == 0)
    server.thaw()
    assert recovers(node, reader.reboot())


def test_daemon_may_start_before_its_server(boot, serve):
    server = serve()
    server.kill()
    writer, reader = boot(remote=server.url), boot(remote=server.url)
    assert reader.fetch(*prefix(1)) == 0
    server.start()
    assert recovers(writer, reader)


def test_stores_outrun_a_dead_server_and_are_counted_as_skipped(boot, serve):
    server = serve()
    node = boot(remote=server.url)
    server.kill()
    eventually(lambda: node.tier("remote")["errors"])
    for i in range(20_000):
        assert node.cache.put(str(i), b"x")
    figures = node.tier("remote")
    assert figures["backlog"] < 20_000
    assert figures["backlog"] + figures["skipped"] == 20_000
    server.start()
    node.drain()
    assert node.tier("remote")["skipped"] + len(server.records()) == 20_000
    assert server.records()


def test_full_server_is_counted_and_still_read(boot, serve):
    server = serve("--maxmemory", "6mb", "--maxmemory-policy", "noeviction")
    writer, reader = boot(remote=server.url), boot(remote=server.url)
    writer.store(*prefix(1))
    writer.store(*prefix(2, 12, MIB))
    assert writer.tier("remote")["errors"] > 0
    assert writer.tier("remote")["skipped"] > 0
    assert reader.fetch(*prefix(1)) == 4
    assert all(server.client.ttl(key) > 0 for key in server.records())
    server.client.config_set("maxmemory", 0)
    assert recovers(writer, reader)


def rewrite(client, key, field, change):
    client.hset(key, field, change(client.hget(key, field)))


def flip(raw, offset):
    return raw[:offset] + bytes([raw[offset] ^ 4]) + raw[offset:][1:]


DAMAGE = {
    "cut-header": lambda client, key: rewrite(client, key, "header", lambda raw: raw[:50]),
    "bit-in-header": lambda client, key: rewrite(client, key, "header", lambda raw: flip(raw, 11)),
    "cut-frame": lambda client, key: rewrite(client, key, "1", lambda raw: raw[:-1]),
    "long-frame": lambda client, key: rewrite(client, key, "0", lambda raw: raw[:9] + raw),
    "bit-in-frame": lambda client, key: rewrite(client, key, "1", lambda raw: flip(raw, 7)),
    "bit-near-end": lambda client, key: rewrite(client, key, "0", lambda raw: flip(raw, -99)),
    "no-frame": lambda client, key: client.hdel(key, "1"),
    "other-type": lambda client, key: client.set(key, "something else"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_value_is_a_counted_miss_and_is_written_again(boot, serve, damage):
    server = serve()
    node = boot(remote=server.url)
    keys, values = prefix(1, 2, MIB)
    for key, value in zip(keys, values, strict=True):
        node.store([key], [value])
    for key in server.records():
        DAMAGE[damage](server.client, key)
    node.reboot()
    assert [node.fetch([key], [None]) for key in keys] == [0, 0]
    figures = node.tier("remote")
    assert (figures["hits"], figures["misses"], figures["errors"]) == (0, 2, 2)
    assert server.client.keys() == [b"shmcache:clears"]
    node.store(keys, values)
    assert node.reboot().fetch(keys, values) == 2


@pytest.mark.parametrize("field", ["header", "0"])
def test_oversized_value_is_not_read_into_memory(boot, serve, field):
    server = serve()
    node = boot(remote=server.url)
    node.store(["key"], [b"value"])
    server.client.setrange("huge", 64 * MIB, "x")
    copy = "redis.call('HSET', KEYS[1], ARGV[1], redis.call('GET', 'huge'))"
    server.client.eval(copy, 1, *server.records(), field)
    node.reboot()
    tracemalloc.start()
    try:
        assert node.fetch(["key"], [None]) == 0
        assert tracemalloc.get_traced_memory()[1] < 16 * MIB
    finally:
        tracemalloc.stop()
    assert node.tier("remote")["errors"] == 1
    node.store(["key"], [b"value"])
    assert node.reboot().fetch(["key"], [b"value"]) == 1


@pytest.mark.parametrize(
    "opening", [b"$999999\r\n", b"HTTP/1.1 400\r\n", b"*1\r\n" * 5000], ids=len
)
def test_server_that_trickles_or_talks_nonsense_is_given_up(monkeypatch, opening):
    monkeypatch.setattr(connection, "CALL_SECONDS", 0.2)

    def trickle():
        with listener.accept()[0] as peer, contextlib.suppress(OSError):
            peer.sendall(opening)
            while True:
                peer.sendall(b"x")
                time.sleep(0.01)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=trickle, daemon=True).start()
        url = RemoteUrl.parse(f"valkey://127.0.0.1:{listener.getsockname()[1]}")
        with pytest.raises((ConnectionError, TimeoutError)):
            connection.Connection(url, Credentials(url), connection.Address(url.host, url.port))


@pytest.mark.parametrize("event", ["evicted", "replaced"])
def test_record_that_changes_while_it_is_read_is_not_damaged(boot, serve, monkeypatch, event):
    server = serve()
    node, other = boot(remote=server.url), boot(remote=server.url)
    node.store(["key"], [b"first"])
    reserve = Loader.reserve

    def reserve_late(*arguments):
        monkeypatch.undo()
        server.client.delete(*server.records())
        if event == "replaced":
            other.store(["key"], [b"other"])
        return reserve(*arguments)

    monkeypatch.setattr(Loader, "reserve", reserve_late)
    assert node.reboot().fetch(["key"], [b"other"]) == (event == "replaced")
    assert node.tier("remote")["errors"] == 0


@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_server_that_fails_in_mid_read_leaves_no_part_of_a_chunk(boot, serve, monkeypatch, fault):
    server = serve()
    node = boot(remote=server.url, size=64 * MIB)
    keys, values = prefix(1, 2, 16 * MIB)
    node.store(keys, values)
    read_into, frames = ValueStream.read_into, itertools.count()

    def read_until_the_fault(stream, place):
        if next(frames) == 40:
            getattr(server, fault)()
        return read_into(stream, place)

    monkeypatch.setattr(ValueStream, "read_into", read_until_the_fault)
    assert node.reboot().fetch(keys, values) == 1
    assert node.tier("remote")["errors"] > 0
    assert node.cache.stats().as_dict()["bytes"]["writing"] == 0


def test_overwritten_table_of_marks_is_replaced(boot, serve):
    server = serve()
    writer, reader = boot(remote=server.url), boot(remote=server.url)
    server.client.set("shmcache:clears", "something else")
    assert recovers(writer, reader)


def test_chunk_recycled_while_it_is_sent_is_never_published(boot, serve, monkeypatch):
    server = serve()
    node = boot(remote=server.url, size=16 * MIB, pin_timeout=0.1)
    run = RemoteClient.run

    def run_after_the_pin_has_run_out(client, commands):
        if commands and commands[0][0] == "HSET":
            monkeypatch.undo()
            eventually(lambda: node.cache.put("usurper", noise(2, 10 * MIB)))
        return run(client, commands)

    monkeypatch.setattr(RemoteClient, "run", run_after_the_pin_has_run_out)
    node.store(["victim"], [noise(1, 10 * MIB)])
    assert node.tier("remote")["skipped"] >= 1
    assert node.reboot().fetch(["victim"], [None]) == 0
    assert node.tier("remote")["errors"] == 0


def test_records_expire_and_a_read_or_a_new_tail_renews_the_head(boot, serve):
    server = serve()
    node = boot(remote=f"{server.url}?expiry=2h")
    keys, values = prefix(1)

    def age():
        for key in server.records():
            server.client.expire(key, 100)

    def all_are_fresh():
        return all(7000 < server.client.ttl(key) <= 7200 for key in server.records())

    node.store(keys[:3], values[:3])
    assert all_are_fresh()
    age()
    node.store(keys, values)
    assert all_are_fresh()
    age()
    assert node.reboot().fetch(keys, values) == 4
    node.drain()
    assert all_are_fresh()


def test_prefixes_and_databases_keep_fleets_apart(boot, serve):
    url = serve().url
    node = boot(remote=url)
    node.store(*prefix(1))
    for other in (boot(remote=f"{url}?prefix=staging"), boot(remote=f"{url}/3")):
        assert other.fetch(*prefix(1)) == 0
        other.cache.clear()
    assert node.reboot().fetch(*prefix(1)) == 4


def test_unix_socket_works(boot, serve, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "socket"
    serve("--unixsocket", path)
    assert recovers(boot(remote=f"unix://{path}"), boot(remote=f"unix://{path}"))


def test_password_works_and_shows_in_no_log_or_stats(boot, serve, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    server = serve(password=PASSWORD)
    (tmp_path / "password").write_text(PASSWORD + "\n")
    daemon = boot(
        DaemonNode,
        remote=f"valkey://:{ENCODED}@127.0.0.1:{server.port}",
        flags=["--log-level", "debug"],
    )
    assert recovers(daemon, boot(remote=f"{server.url}?password_file={tmp_path}/password"))

    # A server without AUTH quotes the command's arguments in its refusal.
    echoing = serve("--rename-command", "AUTH", "")
    refused = boot(remote=f"valkey://:{ENCODED}@127.0.0.1:{echoing.port}")
    assert refused.tier("remote")["errors"] > 0
    server.kill()
    eventually(lambda: daemon.tier("remote")["errors"])
    daemon.stop()
    output = daemon.daemon.log + daemon.daemon.stdout
    shown = output + caplog.text + repr(daemon.config) + repr(daemon.cache.stats())
    assert f"127.0.0.1:{server.port}" in output
    assert "s3cr" not in shown


@pytest.mark.parametrize("database", ["", "/1"])
def test_user_with_only_the_documented_commands_is_enough(boot, serve, database):
    server = serve()
    add_documented_user(server)
    node = boot(remote=f"valkey://kv:pw@127.0.0.1:{server.port}{database}")
    node.cache.clear()
    node.store(*prefix(1))
    assert node.tier("remote")["errors"] == 0
    assert node.reboot().fetch(*prefix(1)) == 4


@pytest.mark.parametrize("fault", [None, "another host's", "untrusted"])
def test_tls_lets_in_only_the_trusted_certificate_of_that_host(boot, serve, tmp_path, fault):
    subject = "DNS:other.invalid" if fault == "another host's" else "IP:127.0.0.1"
    crt, key = certificate(tmp_path, "server", subject)
    our_crt, our_key = certificate(tmp_path, "client", "DNS:client.invalid")
    port = free_port()
    files = ["--tls-cert-file", crt, "--tls-key-file", key, "--tls-ca-cert-file", our_crt]
    server = serve("--tls-port", port, *files)
    trusted = our_crt if fault == "untrusted" else crt
    query = f"ssl_ca_certs={trusted}&ssl_certfile={our_crt}&ssl_keyfile={our_key}"
    node = boot(remote=f"valkeys://127.0.0.1:{port}?{query}")
    if fault:
        assert node.tier("remote")["errors"] > 0
        assert not server.client.keys()
    else:
        node.store(*prefix(1, 4, MIB))
        assert node.reboot().fetch(*prefix(1, 4, MIB)) == 4


def test_rotated_password_is_read_from_its_file(boot, serve, tmp_path):
    server, path = serve(password="first"), tmp_path / "password"
    path.write_text("first")
    writer, reader = (boot(remote=f"{server.url}?password_file={path}") for _ in range(2))
    assert recovers(writer, reader)
    server.client.config_set("requirepass", "second")
    path.write_text("")  # The file is caught in the middle of being written.
    server.client.execute_command("CLIENT", "KILL", "TYPE", "normal")
    eventually(lambda: writer.tier("remote")["errors"])
    path.write_text("second")
    assert recovers(writer, reader)


@pytest.mark.parametrize("fault", ["frozen", "full", "a replica"])
def test_chunks_stored_while_the_server_fails_are_written_when_it_recovers(boot, serve, fault):
    server = serve()
    writer, reader = boot(remote=server.url), boot(remote=server.url)
    nobody = serve()
    nobody.kill()
    begin, end = {
        "frozen": (server.freeze, server.thaw),
        "full": [partial(server.client.config_set, "maxmemory", size) for size in (1, 0)],
        "a replica": [
            partial(server.client.execute_command, "REPLICAOF", *primary)
            for primary in (("127.0.0.1", nobody.port), ("NO", "ONE"))
        ],
    }[fault]
    begin()
    prompts = [prefix(seed, 30, 4 * KIB) for seed in range(4)]
    for prompt in prompts:
        writer.cache.put_prefix(*prompt)
    eventually(lambda: writer.tier("remote")["errors"] > 1)
    end()
    eventually(lambda: [reader.fetch(*prompt) for prompt in prompts] == [30] * 4)
