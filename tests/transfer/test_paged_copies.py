"""Paged KV goes to chunks and back unchanged, by either path and in any layout."""

import itertools

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from fake_device import FakeDevice  # noqa: E402

from shmcache._transfer.host import HostCopier  # noqa: E402
from shmcache._transfer.pages import SKIP, PagedKV  # noqa: E402
from shmcache._transfer.staged import StagedCopier, Staging  # noqa: E402

SIZES = {"L": 3, "B": 12, "H": 2, "N": 16, "C": 24}
LAYOUTS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]
KEYS = [b"first", b"second", b"third"]
SOURCE = np.array([[3, 1, 7], [0, 11, 5], [2, 9, 4]])
TARGET = np.array([[8, 2, 6], [10, 0, 1], [11, 3, 5]])


def layers_in(layout, dtype=torch.bfloat16):
    memory = torch.randint(1, 100, [SIZES[axis] for axis in layout]).to(dtype)
    return list(memory.permute([layout.index(axis) for axis in "LBHNC"]))


def host(layers):
    return HostCopier(PagedKV(layers))


def staged(layers):
    kv = PagedKV(layers)  # two blocks fit the buffer, so a chunk takes two rounds
    return StagedCopier(kv, Staging(FakeDevice(), max(8192, 4096 + 2 * kv.block_bytes + 8)))


@pytest.fixture(params=[host, staged])
def copier(request):
    return request.param


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("saver", "loader"), list(itertools.product([host, staged], repeat=2)))
def test_blocks_arrive_unchanged_and_no_other_block_is_touched(cache, layout, saver, loader):
    source, target = layers_in(layout), layers_in(layout)
    expected = [layer.clone() for layer in target]
    for wanted, layer in zip(expected, source, strict=True):
        wanted[TARGET.ravel()] = layer[SOURCE.ravel()]

    assert saver(source).save(cache, KEYS, SOURCE) == 3
    assert loader(target).load(cache, KEYS, TARGET) == 3
    assert all(map(torch.equal, target, expected))


def test_a_chunk_holds_its_blocks_in_order_and_each_block_its_layers(cache, copier):
    layers = layers_in("LBHNC", torch.float32)
    copier(layers).save(cache, KEYS, SOURCE[:1])
    pages = [layer[block].numpy().tobytes() for block in SOURCE[0] for layer in layers]
    assert cache.get(KEYS[0]) == b"".join(pages)


def test_layers_may_differ_in_size_and_padding_and_lie_in_separate_allocations(cache, copier):
    def layers():
        padded = torch.randint(0, 255, [12, 70], dtype=torch.uint8)[:, 3:40]
        split_blocks = torch.rand(24, 2, 8, 4).unflatten(0, (12, 2))
        return [torch.rand(12, 5, 3), padded, split_blocks, torch.rand(12, 5, 3)]

    source, target = layers(), layers()
    assert copier(source).save(cache, KEYS, SOURCE) == 3
    assert copier(target).load(cache, KEYS, TARGET) == 3
    for before, after in zip(source, target, strict=True):
        assert torch.equal(before[SOURCE.ravel()], after[TARGET.ravel()])


def test_a_skipped_block_is_written_nowhere(cache, copier):
    source, target = layers_in("LBNHC"), layers_in("LBNHC")
    expected = [layer.clone() for layer in target]
    for wanted, layer in zip(expected, source, strict=True):
        wanted[[6, 10, 1]] = layer[[7, 0, 5]]
    copier(source).save(cache, KEYS, SOURCE)

    assert copier(target).load(cache, KEYS[:2], np.array([[SKIP, SKIP, 6], [10, SKIP, 1]])) == 2
    assert all(map(torch.equal, target, expected))


def test_a_load_stops_at_the_first_missing_chunk_and_leaves_no_pin(cache, copier):
    moving = copier(layers_in("LBHNC"))
    moving.save(cache, KEYS, SOURCE)
    cache.delete(KEYS[1])
    assert moving.load(cache, KEYS, TARGET) == 1
    assert cache.stats().as_dict()["bytes"]["pinned"] == 0


def test_a_save_continues_a_prefix_and_says_where_a_broken_one_ends(cache, copier):
    moving = copier(layers_in("LBHNC"))
    assert moving.save(cache, KEYS, SOURCE[:1]) == 1
    assert moving.save(cache, KEYS, SOURCE[2:], start=2) == 1
    assert KEYS[2] not in cache
    assert moving.save(cache, KEYS, SOURCE) == 3


def test_a_save_planned_before_a_clear_stores_nothing(cache, copier):
    epoch = cache.epoch
    cache.clear()
    assert copier(layers_in("LBHNC")).save(cache, KEYS, SOURCE, epoch=epoch) == 0
    assert cache.lookup(KEYS) == 0


def test_a_chunk_of_another_size_is_an_error_and_leaves_no_pin(cache, copier):
    cache.put(KEYS[0], b"short")
    with pytest.raises(ValueError, match="bytes"):
        copier(layers_in("LBHNC")).load(cache, KEYS, TARGET)
    assert cache.stats().as_dict()["bytes"]["pinned"] == 0


@pytest.mark.parametrize("block", [12, -2])
def test_a_block_that_does_not_exist_is_refused_before_any_copy(cache, copier, block):
    moving = copier(layers_in("LBHNC"))
    for move in (moving.save, moving.load):
        with pytest.raises(ValueError, match="there are 12 blocks"):
            move(cache, KEYS, np.array([[0, block]]))
