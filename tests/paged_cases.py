"""What every way of copying paged KV must do. A test file imports these, and gives `place`.

Layers are made and compared on the host, so that the only work on a GPU is the copier's own.
"""

import threading

import numpy as np
import pytest
import torch
from support import as_engine

from shmcache._transfer import job
from shmcache._transfer.copier import open_copier
from shmcache._transfer.finite import FLOAT_DTYPES, Floats
from shmcache._transfer.job import SaveResult
from shmcache._transfer.pages import SKIP, PagedKV

SIZES = {"L": 3, "B": 12, "H": 2, "N": 16, "C": 24}
LAYOUTS = ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"]
KEYS = [b"first", b"second", b"third"]
SOURCE = np.array([[3, 1, 7], [0, 11, 5], [2, 9, 4]])
TARGET = np.array([[8, 2, 6], [10, 0, 1], [11, 3, 5]])


class Engine:
    """Some allocations on a device, the layers that `view` finds in them, and their copier."""

    def __init__(self, buffers, view, device, method="auto", floats=()):
        self.buffers, self._view = [buffer.to(device) for buffer in buffers], view
        self.kv = PagedKV(view(*self.buffers), floats)
        # Two blocks fit each half of the staging buffer, so that a chunk takes two rounds.
        self.copier = open_copier([self.kv], method, 4 * self.kv.block_bytes + 32)
        assert self.copier.method == ("host" if device == "cpu" else method), self.copier.failure

    def layers(self):
        return self._view(*(buffer.cpu().clone() for buffer in self.buffers))

    def save(self, cache, keys, table, **options):
        return self.copier.save(
            as_engine(cache), 0, keys, table, after=self.copier.record_event(), **options
        )

    def load(self, cache, keys, table, **options):
        return self.copier.load(
            as_engine(cache), 0, keys, table, after=self.copier.record_event(), **options
        )


def engine_in(layout, *place, dtype=torch.bfloat16):
    memory = torch.randint(1, 100, [SIZES[axis] for axis in layout]).to(dtype)
    order = [layout.index(axis) for axis in "LBHNC"]
    return Engine([memory], lambda memory: list(memory.permute(order)), *place)


def after_copying(source, source_blocks, target, target_blocks):
    expected = target.layers()
    for wanted, layer in zip(expected, source.layers(), strict=True):
        wanted[target_blocks] = layer[source_blocks]
    return expected


def held_bytes(cache):
    figures = cache.stats().as_dict()["bytes"]
    return figures["pinned"] + figures["writing"]


class PagedCases:
    @pytest.fixture(autouse=True, params=["one batch", "a batch for each chunk"])
    def batches(self, request, monkeypatch):
        if request.param != "one batch":
            monkeypatch.setattr(job, "BATCH_BYTES", 1)

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_blocks_arrive_unchanged_and_no_other_block_is_touched(self, cache, place, layout):
        for saver, loader in ((place, ["cpu"]), (["cpu"], place)):
            cache.clear()
            source, target = engine_in(layout, *saver), engine_in(layout, *loader)
            expected = after_copying(source, SOURCE.ravel(), target, TARGET.ravel())
            assert source.save(cache, KEYS, SOURCE) == SaveResult(3, 3)
            assert target.load(cache, KEYS, TARGET) == 3
            assert all(map(torch.equal, target.layers(), expected))
            assert held_bytes(cache) == 0

    @pytest.mark.parametrize("layout", LAYOUTS)
    def test_one_head_of_two_makes_the_chunks_of_an_engine_with_one(self, cache, place, layout):
        order = [layout.index(axis) for axis in "LBHNC"]
        one, two = (
            torch.rand([(SIZES | {"H": heads})[axis] for axis in layout]) for heads in (1, 2)
        )
        page = 4 * SIZES["N"] * SIZES["C"]
        floats = [Floats(2 * page, page, "float32")]
        two.permute(order)[2, SOURCE[0, 0], 0, 5, 5] = torch.nan  # This is in the other head.
        two.permute(order)[2, SOURCE[2, 1], 1, 15, 23] = torch.nan
        narrow = Engine([one], lambda memory: list(memory.permute(order)), *place)
        wide = Engine([two], lambda it: list(it.permute(order)[:, :, 1:]), *place, floats=floats)

        expected = after_copying(wide, SOURCE[:2].ravel(), narrow, TARGET[:2].ravel())
        assert wide.save(cache, KEYS, SOURCE) == (2, 2, True)
        assert narrow.load(cache, KEYS, TARGET) == 2
        assert all(map(torch.equal, narrow.layers(), expected))

        cache.clear()
        expected = after_copying(narrow, TARGET.ravel(), wide, SOURCE[::-1].ravel())
        other_head = two.permute(order)[:, :, 0].nan_to_num()
        narrow.save(cache, KEYS, TARGET)
        assert wide.load(cache, KEYS, SOURCE[::-1]) == 3
        assert all(map(torch.equal, wide.layers(), expected))
        assert torch.equal(wide.buffers[0].cpu().permute(order)[:, :, 0].nan_to_num(), other_head)

    def test_a_chunk_holds_its_blocks_in_order_and_each_block_its_layers(self, cache, place):
        engine = engine_in("LBHNC", *place, dtype=torch.float32)
        engine.save(cache, KEYS, SOURCE[:1])
        pages = [layer[block].numpy().tobytes() for block in SOURCE[0] for layer in engine.layers()]
        assert cache.get(KEYS[0]) == b"".join(pages)
        with cache.pin(KEYS[0]) as pin:
            assert pin.dtype == "float32"

    def test_layers_may_differ_in_size_padding_alignment_and_allocation(self, cache, place):
        def view(plain, padded, split, large):
            return [plain, padded[:, 3:40], split.unflatten(0, (12, 2)), large]

        def engine():
            padded = torch.randint(0, 255, [12, 70], dtype=torch.uint8)
            buffers = [torch.rand(12, 5, 3), padded, torch.rand(24, 2, 8, 4), torch.rand(12, 9000)]
            return Engine(buffers, view, *place)

        source, target = engine(), engine()
        expected = after_copying(source, SOURCE.ravel(), target, TARGET.ravel())
        padding = target.buffers[1].cpu()[:, 40:].clone()
        assert source.save(cache, KEYS, SOURCE).present == 3
        assert target.load(cache, KEYS, TARGET) == 3
        assert all(map(torch.equal, target.layers(), expected))
        assert torch.equal(target.buffers[1].cpu()[:, 40:], padding)

    @pytest.mark.parametrize("layout", ["LBNHC", "LHBNC"])
    def test_pinned_chunks_are_loaded_after_a_clear(self, cache, place, layout):
        source, target = engine_in(layout, "cpu"), engine_in(layout, *place)
        expected = after_copying(source, SOURCE.ravel(), target, TARGET.ravel())
        source.save(cache, KEYS, SOURCE)
        pins = [cache.pin(key) for key in KEYS]
        cache.clear()
        with pytest.raises(ValueError, match="do not fit"):
            target.copier.load_pinned(as_engine(cache), 0, pins, TARGET[:, :2])
        after = target.copier.record_event()
        target.copier.load_pinned(as_engine(cache), 0, pins, TARGET, after=after)
        for pin in pins:
            pin.release()
        assert all(map(torch.equal, target.layers(), expected))

    def test_a_skipped_block_is_written_nowhere(self, cache, place):
        source, target = engine_in("LBNHC", *place), engine_in("LBNHC", *place)
        expected = after_copying(source, [7, 0, 5], target, [6, 10, 1])
        source.save(cache, KEYS, SOURCE)
        table = np.array([[SKIP, SKIP, 6], [10, SKIP, 1], [SKIP, SKIP, SKIP]])
        assert target.load(cache, KEYS, table) == 3
        assert all(map(torch.equal, target.layers(), expected))

    @pytest.mark.parametrize("missing", range(3))
    def test_a_load_stops_at_the_first_missing_chunk_and_leaves_no_pin(self, cache, place, missing):
        engine = engine_in("LBHNC", *place)
        engine.save(cache, KEYS, SOURCE)
        cache.delete(KEYS[missing])
        assert engine.load(cache, KEYS, TARGET) == missing
        assert held_bytes(cache) == 0

    def test_a_save_continues_a_prefix_and_says_where_a_broken_one_ends(self, cache, place):
        engine = engine_in("LBHNC", *place)
        assert engine.save(cache, KEYS, SOURCE[:1]) == SaveResult(1, 1)
        assert engine.save(cache, KEYS, SOURCE[2:], start=2) == SaveResult(1, 0)
        assert KEYS[2] not in cache
        assert engine.save(cache, KEYS, SOURCE) == SaveResult(3, 2)
        assert engine.save(cache, KEYS, SOURCE[:0], start=3) == SaveResult(3, 0)

    def test_unchained_chunks_need_no_parents(self, cache, place):
        source, target = engine_in("LBHNC", *place), engine_in("LBHNC", *place)
        expected = after_copying(source, SOURCE[1:].ravel(), target, TARGET[1:].ravel())
        assert source.save(cache, KEYS, SOURCE[2:], start=2, chained=False) == SaveResult(3, 1)
        assert source.save(cache, KEYS, SOURCE[1:], start=1, chained=False) == SaveResult(3, 1)
        assert KEYS[0] not in cache
        assert target.load(cache, KEYS[1:], TARGET[1:]) == 2
        assert all(map(torch.equal, target.layers(), expected))

    def test_a_full_pool_ends_a_save_and_keeps_its_head(self, cache, place):
        engine = Engine([torch.rand(2, 5 << 20)], lambda memory: [memory], *place)
        keys = [bytes([i]) for i in range(6)]  # Each chunk is 20 MiB, and the pool holds three.
        assert engine.save(cache, keys, np.arange(6).reshape(6, 1) % 2) == SaveResult(3, 3)
        assert (cache.lookup(keys), held_bytes(cache)) == (3, 0)

    def test_a_save_planned_before_a_clear_stores_nothing(self, cache, place):
        epoch = cache.epoch
        cache.clear()
        assert engine_in("LBHNC", *place).save(cache, KEYS, SOURCE, epoch=epoch) == SaveResult(0, 0)
        assert cache.lookup(KEYS) == 0

    def test_a_cancelled_job_copies_nothing_more(self, cache, place):
        engine, cancelled = engine_in("LBHNC", *place), threading.Event()
        cancelled.set()
        engine.save(cache, KEYS, SOURCE[:1])
        assert engine.save(cache, KEYS, SOURCE, cancelled=cancelled) == SaveResult(1, 0)
        assert engine.load(cache, KEYS, TARGET, cancelled=cancelled) == 0

    @pytest.mark.parametrize("fault", ["bytes", "dtype"])
    def test_a_chunk_of_another_kind_is_an_error_and_leaves_no_pin(self, cache, place, fault):
        engine = engine_in("LBHNC", *place)
        size = 3 * engine.kv.block_bytes
        cache.put(KEYS[0], b"short" if fault == "bytes" else np.zeros(size // 2, np.float16))
        with pytest.raises(ValueError, match=fault):
            engine.load(cache, KEYS, TARGET)
        assert held_bytes(cache) == 0

    @pytest.mark.parametrize("block", [12, -2])
    def test_a_block_that_does_not_exist_is_refused_before_any_copy(self, cache, place, block):
        engine = engine_in("LBHNC", *place)
        for move in (engine.save, engine.load):
            with pytest.raises(ValueError, match="there are 12 blocks"):
                move(cache, KEYS[:1], np.array([[0, block]]))

    @pytest.mark.parametrize("dtype", sorted(FLOAT_DTYPES))
    def test_a_save_stops_at_the_first_chunk_that_is_not_finite(self, cache, place, dtype):
        kind = getattr(torch, dtype)
        extremes = torch.tensor([torch.finfo(kind).min, torch.finfo(kind).max, 0, -1e-3])
        for bad in (torch.nan, -torch.nan, torch.inf, -torch.inf):
            memory = extremes.repeat(2, 12, 8)
            memory[1, SOURCE[1, 2], 7] = bad
            memory[0, SOURCE[0, 0], 0] = bad  # This layer is not checked.
            memory, page = memory.to(kind), 32 * kind.itemsize
            if memory.float().isfinite().all():
                continue  # This format has no infinity.
            cache.clear()
            engine = Engine([memory], list, *place, floats=[Floats(page, page, dtype)])
            assert engine.save(cache, KEYS, SOURCE) == (1, 1, True)
            assert ([key in cache for key in KEYS], held_bytes(cache)) == ([True, False, False], 0)

    def test_stats_show_the_method(self, cache, place):
        copier = engine_in("LBHNC", *place).copier
        copier.prepare(as_engine(cache), wait=True)
        assert [client.copy_method for client in cache.stats().clients] == [copier.method]
