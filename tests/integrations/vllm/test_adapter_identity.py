"""An adapter's KV is shared under the weights that every rank has really loaded."""

import time

import pytest
import simulation
from simulation import CHUNK, Shape
from tiny_models import prompt, write_adapter
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest

from shmcache.integrations.vllm._identity import weights as worker_identity
from shmcache.integrations.vllm._identity.adapters import AdapterLoads

TOKENS = prompt(4 * CHUNK + 1, "adapters")
ALL = 4 * CHUNK


class LoraWorker(simulation.Worker):
    """Keeps adapters by number and reads a path when it lacks one, as vLLM's manager does."""

    def connect(self, config, kv_config):
        self.loads, self.resident, self.during_read = AdapterLoads(), set(), lambda: None
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(worker_identity, "loads_of_this_process", lambda: self.loads)
            return super().connect(config, kv_config)

    def list_adapters(self):
        return self.resident

    def load(self, lora):
        self.loads.load(lambda *_: self.during_read(), self, lora)
        self.resident.add(lora.lora_int_id)

    def forward(self, work):
        for lora in filter(None, (share.request.lora_request for share in work)):
            if lora.load_inplace or lora.lora_int_id not in self.resident:
                self.load(lora)
        super().forward(work)


@pytest.fixture
def start(simulate):
    def enable_lora(config):
        config.lora_config = LoRAConfig(max_loras=4)

    return lambda **shape: simulate(Shape(**shape), change=enable_lora, worker=LoraWorker)


@pytest.fixture
def folder(tmp_path):
    write_adapter(tmp_path / "adapter", seed=1)
    return tmp_path / "adapter"


def lora(folder, number=1, name="tuned", **options):
    return LoRARequest(name, number, str(folder), **options)


def run(engine, request, weights, tokens=TOKENS):
    """The simulated layers fail if they are given the KV of other `weights`."""
    return engine.run(tokens, lora_request=request, variant=weights)


def load(engine, request):
    for worker in engine.workers:
        worker.load(request)


@pytest.mark.parametrize("shape", [{}, {"tp": 2, "async_scheduling": True}, {"pp": 2}])
def test_the_same_weights_share_under_any_name_number_and_path(start, folder, tmp_path, shape):
    first, second = start(**shape), start(**shape)
    copy = lora(write_adapter(tmp_path / "copy", seed=1), 7, "other")
    load(second, copy)
    assert (run(first, lora(folder), 1), run(second, copy, 1)) == (0, ALL)
    assert second.run(TOKENS) == 0


def test_a_known_adapter_costs_later_requests_no_step(start, folder):
    engine = start()
    run(engine, lora(folder), 1)
    engine.add(prompt(9, "later"), lora_request=lora(folder), variant=1)
    engine.step()
    assert engine.scheduler.requests.keys() == {r.request_id for r in engine.scheduler.running}


def test_new_files_count_only_once_the_workers_have_read_them(start, folder):
    engine = start()
    load(engine, lora(folder))
    write_adapter(folder, seed=2)
    assert [run(engine, lora(folder), 1) for _ in range(2)] == [0, ALL]
    assert run(start(), lora(folder), 2) == 0
    engine.workers[0].resident.clear()
    assert run(engine, lora(folder), 2) == ALL


def test_a_request_that_loads_in_place_gets_the_kv_of_the_new_files(start, folder):
    engine = start()
    run(engine, lora(folder), 1)
    write_adapter(folder, seed=2)
    assert [run(engine, lora(folder, load_inplace=True), 2) for _ in range(2)] == [0, ALL]


def test_a_number_that_is_loaded_from_another_path_loses_its_old_kv(start, folder, tmp_path):
    engine = start()
    run(engine, lora(folder), 1)
    load(engine, lora(write_adapter(tmp_path / "other", seed=2)))
    assert run(engine, lora(folder), 2) == 0
    assert run(start(), lora(folder), 1) == ALL


def test_ranks_that_hold_different_weights_cache_for_their_engine_alone(start, folder):
    engine = start(tp=2)
    engine.workers[0].load(lora(folder))
    write_adapter(folder, seed=2)
    engine.workers[1].load(lora(folder))
    assert [run(engine, lora(folder), 3) for _ in range(2)] == [0, ALL]
    for seed in (2, 1):
        write_adapter(folder, seed=seed)
        assert run(start(tp=2), lora(folder), seed) == 0


def test_no_rank_saves_a_step_in_which_another_read_changed_files(start, folder):
    engine = start(tp=2, mla=True)  # Rank 0 alone stores the KV.
    engine.workers[1].during_read = lambda: write_adapter(folder, seed=2)
    assert run(engine, lora(folder), 3) == 0
    assert engine.cache.stats().chunks == 0


def test_a_request_whose_adapter_is_replaced_saves_no_more(start, folder):
    engine = start()
    chat = engine.add(TOKENS, 20, lora_request=lora(folder), variant=1)
    while engine.cache.stats().chunks < 4:
        engine.step(release=9)
        time.sleep(0.001)
    for seed in (2, 1):
        write_adapter(folder, seed=seed)
        load(engine, lora(folder))
    engine.drain()
    assert run(start(), lora(folder), 1, chat) == ALL


def test_a_local_hit_on_an_adapters_old_weights_is_not_saved_for_the_new(start, folder):
    engine = start()
    for number in (1, 2):  # vLLM's prefix cache serves the second request the first one's KV.
        write_adapter(folder, seed=number)
        engine.add(TOKENS, lora_request=lora(folder, number), variant=1)
        engine.drain()
    assert run(start(), lora(folder), 2) == 0


def test_weights_that_an_eviction_would_replace_are_not_exposed_to_one(start, folder, tmp_path):
    engine, other = start(), lora(write_adapter(tmp_path / "other", seed=3), 2, "other")
    run(engine, other, 3)
    run(engine, lora(folder), 1)
    write_adapter(folder, seed=2)

    # While its KV is being loaded, a request for another adapter waits.
    engine.scheduler.reset_prefix_cache()
    engine.add(TOKENS, lora_request=lora(folder), variant=1)
    while not engine.workers[0].held:
        engine.step(release=0)
    engine.add(prompt(5, "other"), 50, lora_request=other, variant=3)
    computed = engine.counts["computed_tokens"]
    for _ in range(3):
        engine.step(release=0)
    assert engine.counts["computed_tokens"] == computed
    engine.drain()

    # While another adapter is in use, nothing is loaded for it.
    engine.add(prompt(5, "other"), 50, lora_request=other, variant=3)
    engine.step()
    hits = engine.counts["hit_tokens"]
    engine.add(TOKENS, lora_request=lora(folder, name="no local hit"), variant=1)
    engine.drain()
    assert engine.counts["hit_tokens"] == hits
