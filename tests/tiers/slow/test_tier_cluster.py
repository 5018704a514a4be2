"""A cluster stays in use through dead shards, failovers and slots that move."""

import itertools

import pytest
from tier_nodes import KIB, MIB, noise, prefix, recovers
from tier_servers import Cluster, add_documented_user, certificate, eventually, free_port

from shmcache._tiers.remote.stream import ValueStream
from shmcache._tiers.remote.topology import slot_of


def unchained(first, count):
    return {f"key-{number}": noise(number, 4 * KIB) for number in range(first, first + count)}


def store_each(node, chunks):
    for key, value in chunks.items():
        assert node.cache.put(key, value)
    node.drain()


def fetch_each(node, chunks):
    return sum(node.fetch([key], [value]) for key, value in chunks.items())


def shard_of(cluster, key):
    return cluster.nodes[next(n for n in range(3) if slot_of(key) < 16384 * (n + 1) // 3)]


def command(server, *words):
    return server.client.execute_command(*words)


def test_slots_are_computed_as_the_server_does(cluster):
    for key in ("shmcache:clears", "{shmcache:1:ab}:77", "a/b.c-d_e"):
        assert slot_of(key) == command(cluster.nodes[0], "CLUSTER", "KEYSLOT", key)


@pytest.mark.parametrize("name", ["127.0.0.1", "localhost"])
def test_cluster_works_over_tls_with_a_restricted_user(boot, serve, tmp_path, name):
    """The nodes announce IP addresses, and the certificate has only the name in the URL."""
    crt, key = certificate(tmp_path, "server", f"{'DNS' if name.isalpha() else 'IP'}:{name}")
    files = ["--tls-cert-file", crt, "--tls-key-file", key, "--tls-ca-cert-file", crt]
    tls = ["--tls-port", free_port, "--tls-cluster", "yes", "--tls-auth-clients", "no", *files]
    cluster = serve(*tls, kind=Cluster)
    for server in cluster.nodes:
        add_documented_user(server, "+cluster|slots", "+asking")
    port = cluster.nodes[0].client.config_get("tls-port")["tls-port"]
    node = boot(remote=f"valkeys://kv:pw@{name}:{port}?ssl_ca_certs={crt}")
    prompt = prefix(1, 40)
    node.store(*prompt)
    assert all(server.records() for server in cluster.nodes)
    assert node.reboot().fetch(*prompt) == 40
    assert node.tier("remote")["errors"] == 0


def test_database_number_is_used_or_refused_and_never_ignored(boot, serve, caplog):
    has_databases = bool(serve().client.config_get("cluster-databases"))
    cluster = serve(*(["--cluster-databases", 4] if has_databases else []), kind=Cluster)
    node, prompt = boot(remote=f"{cluster.url}/3"), prefix(1, 20, KIB)
    if has_databases:
        node.store(*prompt)
        assert node.reboot().fetch(*prompt) == 20
        assert {db for server in cluster.nodes for db in server.client.info("keyspace")} == {"db3"}
    else:
        assert "database 3 was refused" in caplog.text
    assert not any(server.client.keys() for server in cluster.nodes)


@pytest.mark.parametrize(("shard", "fault"), [(0, "kill"), (1, "freeze"), (2, "kill")])
def test_dead_shard_costs_only_its_own_keys_until_it_returns(boot, serve, shard, fault):
    """One of the three is named in the URL, and one has the table of clears."""
    cluster = serve("--cluster-require-full-coverage", "no", kind=Cluster)
    dead, chunks = cluster.nodes[shard], unchained(0, 30)
    living = [server for server in cluster.nodes if server is not dead]
    writer, reader = boot(remote=cluster.url), boot(remote=cluster.url)
    dead.client.save()
    getattr(dead, fault)()
    store_each(writer, chunks)
    eventually(lambda: len([*living[0].records(), *living[1].records()]) > 5)
    assert writer.tier("remote")["errors"] > 0
    eventually(lambda: reader.tier("remote")["errors"])
    latecomer = boot(remote=living[0].url)
    counts = []

    def reads_all_that_the_living_have():
        counts[:] = [sum(len(server.records()) for server in living)]
        return [fetch_each(node, chunks) for node in (reader, latecomer)] == counts * 2

    eventually(reads_all_that_the_living_have)
    dead.start() if fault == "kill" else dead.thaw()
    eventually(lambda: fetch_each(reader, chunks) == 30)
    published = [key for key in dead.records() if not key.startswith(b"{")]
    assert counts[0] == 30 - len(published)


def test_clear_reaches_other_nodes_while_the_shard_of_the_table_is_dead(boot, serve, caplog):
    cluster = serve("--cluster-require-full-coverage", "no", kind=Cluster)
    first, second, chunks = boot(remote=cluster.url), boot(remote=cluster.url), unchained(0, 12)
    store_each(second, chunks)
    dead = shard_of(cluster, "shmcache:clears")
    dead.client.save()
    dead.kill()
    first.cache.clear()
    assert "has not reached every tier" in caplog.text
    eventually(lambda: "key-0" not in second.cache)
    assert fetch_each(second, dict.fromkeys(chunks)) == 0
    dead.start()
    eventually(lambda: cluster.is_whole() and dead.client.zcount("shmcache:clears", 1, "inf"))
    assert fetch_each(boot(remote=cluster.url), dict.fromkeys(chunks)) == 0


def test_replica_that_the_cluster_elects_serves_the_records_and_takes_new_ones(boot, serve):
    timeout = ["--cluster-node-timeout", 1500, "--repl-diskless-sync-delay", 0]
    cluster = serve(*timeout, kind=Cluster)
    primary = shard_of(cluster, "shmcache:clears")
    replica = serve("--cluster-enabled", "yes", "--cluster-port", bus := free_port(), *timeout)
    for server in cluster.nodes:
        command(server, "CLUSTER", "MEET", "127.0.0.1", replica.port, bus)
    eventually(lambda: b"cluster_state:ok" in command(replica, "CLUSTER", "INFO"))
    command(replica, "CLUSTER", "REPLICATE", command(primary, "CLUSTER", "MYID"))
    writer, reader = boot(remote=primary.url), boot(remote=primary.url)
    before, during = prefix(1, 30, 4 * KIB), prefix(2, 30, 4 * KIB)
    writer.store(*before)
    eventually(lambda: replica.records() == primary.records() != [])
    eventually(lambda: all(b"slave" in command(s, "CLUSTER", "NODES") for s in cluster.nodes))

    primary.kill()
    writer.cache.put_prefix(*during)
    eventually(lambda: replica.client.info("replication")["role"] == "master")
    eventually(lambda: (reader.fetch(*before), reader.fetch(*during)) == (30, 30))


class Migration:
    """Moves slots from one node to another in the steps that `--cluster reshard` takes."""

    def __init__(self, cluster, slots, source, target):
        self.cluster, self.slots, self.source, self.target = cluster, slots, source, target
        self._set(target, "IMPORTING", source)
        self._set(source, "MIGRATING", target)

    def _set(self, server, state, other):
        other_id, steps = command(other, "CLUSTER", "MYID"), server.client.pipeline(False)
        for slot in self.slots:
            steps.execute_command("CLUSTER", "SETSLOT", slot, state, other_id)
        steps.execute()

    def move_keys(self, step=1):
        keys = [key for key in self.source.client.keys("*") if slot_of(key.decode()) in self.slots]
        for key in keys[::step]:
            command(self.source, "MIGRATE", "127.0.0.1", self.target.port, key, 0, 10_000)
        return len(keys[::step])

    def finish(self):
        self.move_keys()
        for server in dict.fromkeys([self.target, self.source, *self.cluster.nodes]):
            self._set(server, "NODE", self.target)


def test_reads_writes_and_clears_go_on_while_slots_migrate(boot, serve):
    cluster = serve(kind=Cluster)
    writer, reader = boot(remote=cluster.url), boot(remote=cluster.url)
    before, during = prefix(1, 40, 4 * KIB), prefix(2, 40, 4 * KIB)
    writer.store(*before)
    source = shard_of(cluster, "shmcache:clears")
    number = cluster.nodes.index(source)
    slots = set(range(16384 * number // 3, 16384 * (number + 1) // 3))
    slots.discard(min(slots - {slot_of("shmcache:clears")}))  # It stays a primary.
    migration = Migration(cluster, slots, source, cluster.nodes[number - 1])
    assert migration.move_keys(step=2) > 2
    assert reader.fetch(*before) == 40
    writer.store(*during)
    assert reader.fetch(*during) == 40
    reader.drain()
    migration.move_keys()
    with writer.attach("other") as other:
        other.clear()
    assert migration.target.client.keys("shmcache:clears")
    assert reader.reboot().fetch(*before) == 40
    reader.drain()
    migration.finish()
    assert [reader.reboot().fetch(*prompt) for prompt in (before, during)] == [40, 40]
    assert recovers(writer, reader)
    assert writer.tier("remote")["skipped"] == 0


def test_record_that_migrates_in_the_middle_of_its_read_arrives(boot, serve, monkeypatch):
    cluster = serve(kind=Cluster)
    node, value = boot(remote=cluster.url), noise(0, 12 * MIB)
    node.store(["key"], [value])
    source = next(server for server in cluster.nodes if server.records())
    target = cluster.nodes[cluster.nodes.index(source) - 1]
    migration = Migration(cluster, {slot_of(source.records()[0].decode())}, source, target)
    read_into, frames = ValueStream.read_into, itertools.count()

    def read_and_migrate(stream, place):
        if next(frames) == 1:
            migration.move_keys()
        return read_into(stream, place)

    monkeypatch.setattr(ValueStream, "read_into", read_and_migrate)
    assert node.reboot().fetch(["key"], [value]) == 1
    assert target.records()
    assert node.tier("remote")["errors"] == 0
