"""The tokens that KV events need share the fate of their chunks, and do not harm eviction."""

import hashlib
import random
import struct
import time
from pathlib import Path

import pytest
from support import KIB, MIB

import shmcache
from shmcache._client.engine import Catalog, EngineClient, Transcript, id_of
from shmcache._pool.native import lib

PART = b"part"


@pytest.fixture
def client(pool_name):
    shmcache.create(pool_name, size="16MiB", min_chunk="16KiB").close()
    with EngineClient.open(pool_name, "model", "test") as client:
        yield client


def digests_of(name, length):
    return [hashlib.sha256(f"{name} {at}".encode()).digest()[:28] for at in range(length)]


def tokens_of(digest):
    return struct.unpack("<7i", digest[::-1])


def save(client, digests, nbytes=64 * KIB, **options):
    keys = [digest + PART for digest in digests]
    return client.put_prefix(keys, [bytes(nbytes)] * len(keys), **options)


def transcribe(client, digests):
    for position, digest in enumerate(digests):
        parent = id_of(digests[position - 1]) if position else 1
        transcript = Transcript(digest, parent, position, ((PART,), (), ()), tokens_of(digest))
        client.transcripts().put(transcript, digest + PART)


def is_spelt(pool_name, digest):
    return digest[::-1] in Path(f"/dev/shm/shmcache.{pool_name}").read_bytes()


def test_a_tenants_tokens_are_counted_and_cleared_with_its_chunks(client, pool_name):
    prompts = {salt: digests_of(salt, 2) for salt in ("leaves", "stays")}
    for salt, digests in prompts.items():
        save(client, digests, tenant=salt)
        transcribe(client, digests)
    assert [tenant.bytes for tenant in client.stats().tenants] == [2 * (64 + 4) * KIB] * 2
    client.clear_tenant("leaves")
    assert [client.transcripts().count(it) for it in prompts.values()] == [0, 2]
    assert [is_spelt(pool_name, it[0]) for it in prompts.values()] == [False, True]


def test_stats_count_tokens_as_bytes_but_as_no_chunks_stores_or_pins(client):
    save(client, digests := digests_of("counted", 2), tenant="one")
    transcribe(client, digests)
    stats = client.stats()
    (namespace,) = (it for it in stats.namespaces if it.name == "model")
    (tenant,), (slab,) = stats.tenants, stats.slabs
    assert [it.chunks for it in (stats, namespace, tenant, slab)] == [2] * 4
    assert (stats.stores, stats.bytes.pinned) == (2, 0)
    assert stats.bytes.evictable == namespace.bytes == 2 * (64 + 4) * KIB


def test_tokens_are_as_old_as_their_chunk_and_a_survey_finds_both_expired(client):
    save(client, digests := digests_of("old", 1))
    time.sleep(1)
    transcribe(client, digests)
    assert client.transcripts().survey().any()
    lib.shmc_set_tenancy(client._pool.handle, 0, 1)
    assert not client.transcripts().survey().any()
    assert client.stats().expired_chunks == 1


def test_the_tokens_of_chunks_on_the_disk_cannot_fill_a_tenants_quota(client):
    lib.shmc_set_tenancy(client._pool.handle, MIB // 2, 0)
    catalog = Catalog(client.transcripts())
    for number in range(200):
        digests = digests_of(number, 1)
        assert save(client, digests, tenant="busy") == 1
        transcribe(client, digests)
        client.transcripts().set_on_disk(id_of(digests[0]), 7)
        catalog.refresh(patience=0)
    assert sum(not chunk.is_held(chunk.in_pool) for chunk in catalog.chunks.values()) == 4


def hit_ratio(client, *, transcribes):
    rng, catalog, hits, asked = random.Random(0), Catalog(client.transcripts()), 0, 0
    for _ in range(3000):
        chat = int(rng.expovariate(1 / 25))
        digests = digests_of(chat, 2 + chat % 9)
        hits, asked = hits + client.lookup([it + PART for it in digests]), asked + len(digests)
        save(client, digests, 512 * KIB)
        if transcribes:
            transcribe(client, digests)
            catalog.refresh(patience=0)
    return hits / asked


def test_transcripts_cost_few_hits(pool_name):
    ratios = []
    for transcribes in (False, True):
        shmcache.create(pool_name, size="64MiB").close()
        with EngineClient.open(pool_name, "model", "test") as client:
            ratios.append(hit_ratio(client, transcribes=transcribes))
        shmcache.destroy(pool_name)
    assert ratios[1] > 0.95 * ratios[0]


def test_a_survey_amid_the_transcripts_of_a_model_with_no_attention_drops_none(client):
    client._pool.set_quotas({"*": 256 * KIB})
    transcripts, digests = client.transcripts(), digests_of("states", 6)
    assert transcripts.allowance() < len(digests) - 1
    catalog, checkpoint = Catalog(transcripts), digests[-1] + PART
    client.put(checkpoint, b"state")
    for position, digest in enumerate(digests):
        parent = id_of(digests[position - 1]) if position else 1
        transcript = Transcript(digest, parent, position, ((), (), (PART,)), tokens_of(digest))
        transcripts.put(transcript, checkpoint)
        catalog.refresh(0)
    assert transcripts.count(digests) == len(digests)
    client.delete(checkpoint)
    catalog.refresh(0)
    assert transcripts.count(digests) <= transcripts.allowance()
