"""Room moves between chunk sizes as the traffic does."""

import random
from collections import OrderedDict

import pytest
from support import KIB, MIB, chain
from traffic import claim, new_prompt, serve, stranded

import shmcache


def padded(nbytes):
    return -(-nbytes // 4096) * 4096


def share_of(cache, nbytes):
    stats = cache.stats()
    held = sum(slab.bytes for slab in stats.slabs if slab.chunk_bytes == padded(nbytes))
    return held / stats.capacity_bytes


def stream(cache, nbytes, turnovers, length, store=claim):
    count = int(turnovers * cache.stats().capacity_bytes / padded(nbytes) / length)
    prompts = [new_prompt(length) for _ in range(count)]
    for keys in prompts:
        store(cache, keys, nbytes)
    return prompts


@pytest.fixture
def big(pool_name):
    with shmcache.create(pool_name, size="512MiB", pin_timeout=600) as cache:
        yield cache
        cache._pool.check()


@pytest.mark.parametrize("store", [claim, serve])
@pytest.mark.parametrize("pinned_share", [0, 0.01])
def test_new_size_wins_the_pool_within_three_turnovers(big, pinned_share, store):
    prompts = stream(big, MIB, 1.2, 16)
    for keys in prompts * 3:
        big.lookup(keys)
    present = [key for keys in prompts for key in keys if key in big]
    pins = [big.pin(key) for key in random.Random(0).sample(present, round(500 * pinned_share))]

    for nbytes in (3 * MIB + 12345, 70_001):
        stream(big, nbytes, 3, 12, store)
        assert share_of(big, nbytes) >= 0.9
    assert not any(big.stats().as_dict()["refused"].values())
    for pin in pins:
        pin.release()


def test_chunks_stranded_by_another_size_go_early(big):
    prompts = stream(big, MIB, 1, 50)
    stream(big, 3 * MIB, 0.3, 4)
    assert len(stranded(big, prompts)) <= 2


def byte_lru_hits(requests, capacity):
    cached, used, hits = OrderedDict(), 0, 0
    for keys, sizes in requests:
        hits += next((n for n, key in enumerate(keys) if key not in cached), len(keys))
        for key, nbytes in zip(reversed(keys), reversed(sizes), strict=True):
            used += 0 if key in cached else nbytes
            cached[key] = nbytes
            cached.move_to_end(key)
        while used > capacity:
            used -= cached.popitem(last=False)[1]
    return hits


def recent_prompts(rng, sizes):
    stacks = {nbytes: [] for nbytes in sizes}
    for number in range(3000):
        nbytes = rng.choice(sizes)
        stack, depth = stacks[nbytes], int(rng.expovariate(1 / 30))
        repeat = rng.random() < 0.6 and depth < len(stack)
        stack.append(stack.pop(-1 - depth) if repeat else chain(number, rng.randint(1, 16)))
        yield stack[-1], nbytes


def fixed_documents(rng, sizes):
    documents = [(chain(number, rng.randint(1, 16)), sizes[number % 2]) for number in range(120)]
    return rng.choices(documents, k=3000)


@pytest.mark.parametrize("sizes", [(64 * KIB, 200 * KIB), (72 * KIB, MIB), (256 * KIB, 300 * KIB)])
@pytest.mark.parametrize("traffic", [recent_prompts, fixed_documents])
def test_two_busy_models_match_an_ideal_byte_counting_lru(pool_name, sizes, traffic, monkeypatch):
    rng = random.Random(1)
    requests = list(traffic(rng, sizes))
    monkeypatch.setattr("secrets.randbits", rng.getrandbits)  # the pool's hash seed
    with shmcache.create(pool_name, size="128MiB") as cache:
        hits = sum(claim(cache, keys, nbytes) for keys, nbytes in requests)
        capacity = cache.stats().capacity_bytes
    ideal = byte_lru_hits([(keys, [nbytes] * len(keys)) for keys, nbytes in requests], capacity)
    total = sum(len(keys) for keys, _ in requests)
    assert hits / total >= ideal / total - 0.02


SHAPES = {  # of a prompt, in pages
    "short tail": lambda rng: [16] * rng.randint(1, 12) + [5],
    "tail of any size": lambda rng: [16] * rng.randint(1, 12) + [rng.randint(1, 15)],
    "tail on most": lambda rng: [8] * rng.randint(10, 30) + [3] * (rng.random() < 0.9),
    "large head": lambda rng: [64] + [3] * rng.randint(1, 6),
    "sizes in turn": lambda rng: [16, 6] * rng.randint(1, 6),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_prefixes_that_change_size_on_the_way_still_turn_over(pool_name, shape):
    rng, zeros = random.Random(3), memoryview(bytes(MIB))
    stack, requests, hits = [], [], 0
    with shmcache.create(pool_name, size="32MiB", min_chunk="4KiB") as cache:
        for _ in range(2000):
            depth, sizes = int(rng.expovariate(1 / 40)), [4 * KIB * n for n in SHAPES[shape](rng)]
            repeat = rng.random() < 0.6 and depth < len(stack)
            keys, sizes = stack.pop(-1 - depth) if repeat else (new_prompt(len(sizes)), sizes)
            stack.append((keys, sizes))
            requests.append((keys, sizes))
            hits += (found := cache.lookup(keys))
            values = [zeros[:nbytes] for nbytes in sizes[found:]]
            assert cache.put_prefix(keys, values, start=found) == len(keys)
        cache._pool.check()
        assert hits >= 0.85 * byte_lru_hits(requests, cache.stats().capacity_bytes)


@pytest.mark.parametrize("largest", [200 * KIB, 2 * MIB])
def test_ten_thousand_sizes_fill_the_pool(big, largest):
    sizes = random.Random(2).sample(range(64 * KIB, largest), 10_000)
    for number, nbytes in enumerate(sizes):
        claim(big, [f"{number}"], nbytes)
    stored = sum(nbytes for number, nbytes in enumerate(sizes) if f"{number}" in big)
    assert stored >= 0.9 * big.stats().capacity_bytes


def test_huge_chunks_work_beside_small_ones(big):
    stream(big, 64 * KIB, 1.1, 20)
    for turn in range(6):
        value = bytes([turn]) * 4096
        with big.reserve(f"huge {turn}", 190 * MIB) as reservation:
            reservation.data[-4096:] = value
        small = stream(big, 64 * KIB, 0.1, 20)
        assert all(big.lookup(keys) == len(keys) for keys in small)
        with big.pin(f"huge {turn}") as pin:
            assert pin.data[-4096:] == value


def test_values_below_min_chunk_keep_being_stored(cache):
    for number in range(5000):
        assert cache.put(f"{number}", b"x")
    assert all(f"{number}" in cache for number in range(4600, 5000))
