"""Saves hold their blocks, and yet never stand in the engine's way."""

import threading
from unittest import mock

import pytest
from simulated_groups import SINCE_0_35, Full, State
from simulation import CHUNK, Shape, warning_in
from tiny_models import prompt
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.request import RequestStatus

import shmcache
from shmcache._transfer.copier import Copier
from shmcache.integrations.vllm import _worker
from shmcache.integrations.vllm._scheduler import jobs, scheduler

TOKENS, OTHER = prompt(4 * CHUNK + 1, "held"), prompt(4 * CHUNK + 1, "other")
ALL = 4 * CHUNK


@pytest.mark.parametrize("groups", [(Full(),), (Full(), State())], ids=["dense", "hybrid"])
def test_no_step_waits_for_a_save_and_none_overwrites_its_blocks(simulate, groups):
    sim = simulate(Shape(groups))
    sim.add(TOKENS)
    sim.steps(3, release=0)
    for turn in range(5):  # These go through all the blocks that are not held.
        sim.add(prompt(len(TOKENS), turn), params={"max_offload_tokens": 0})
        sim.steps(3, release=0)
    assert (sim.counts["length"], sim.stats()["chunks"]) == (6, 0)
    sim.drain()
    assert sim.run(TOKENS) == ALL


def test_a_load_passes_a_save_that_is_stuck(simulate):
    sim = simulate(late=False)
    sim.run(TOKENS)
    copier, resume = sim.workers[0].side.copier, threading.Event()
    save = copier.save
    copier.save = lambda *args, **kwargs: resume.wait(60) and save(*args, **kwargs)
    assert sim.scheduler.reset_prefix_cache()
    sim.add(OTHER)
    sim.step()
    sim.add(TOKENS)
    while sim.scheduler.requests:
        sim.step()
    assert (sim.counts["hit_tokens"], sim.stats()["chunks"]) == (ALL, 5)
    resume.set()
    sim.drain()
    assert sim.run(OTHER) == ALL


def test_a_load_waits_for_earlier_steps_and_a_save_also_for_its_own(simulate):
    sim = simulate()
    sim.run(TOKENS)
    worker, steps = sim.workers[0], []
    copier, forward = worker.side.copier, worker.forward
    worker.forward = lambda work: steps.append(forward(work))
    copier.record_event = lambda: len(steps)
    for name in ("load", "save"):
        setattr(copier, name, mock.Mock(wraps=getattr(copier, name)))
    assert sim.scheduler.reset_prefix_cache()
    sim.add(TOKENS)
    sim.add(OTHER)
    sim.step(release=9)
    waits = [copy.call_args.kwargs["after"] for copy in (copier.load, copier.save)]
    assert waits == [len(steps) - 1, len(steps)]


def test_a_block_is_freed_only_when_every_worker_has_reported(simulate):
    sim = simulate(Shape(tp=2))
    sim.add(TOKENS)
    sim.steps(2, release=0)  # The save is sent once both workers have vouched for their weights.
    held = sim.free_blocks
    sim.workers[0].release(0, 9)
    sim.steps(3, release=0)
    assert sim.free_blocks == held == sim.shape.blocks - 2 - ALL // sim.shape.block
    sim.workers[1].release(0, 9)
    sim.step(release=0)
    assert sim.free_blocks == sim.shape.blocks - 1


def test_a_running_request_that_needs_room_cancels_saves_and_is_not_preempted(simulate):
    sim = simulate(Shape(blocks=13))
    sim.add(TOKENS)
    sim.add(OTHER[:3], 30, params={"max_offload_tokens": 0})
    sim.steps(33, release=0)
    counts = sim.counts
    assert (counts["length"], counts["preemptions"], counts["dropped_reused"]) == (2, 0, 4)
    assert sim.run(TOKENS) == 0


def test_a_waiting_request_cancels_a_save_only_after_a_moment(simulate, monkeypatch):
    monkeypatch.setattr(scheduler, "SAVE_GRACE_SECONDS", 600)
    sim = simulate(Shape(blocks=13))
    for tokens in (TOKENS, OTHER):
        sim.add(tokens)
        sim.steps(5, release=0)
    assert (sim.counts["length"], sim.counts["dropped_reused"]) == (1, 0)
    monkeypatch.setattr(scheduler, "SAVE_GRACE_SECONDS", 0)
    sim.steps(2, release=0)
    assert (sim.counts["length"], sim.counts["dropped_reused"]) == (2, 5)


def test_a_save_that_ignores_its_cancellation_lets_vllm_preempt_instead(simulate, monkeypatch):
    monkeypatch.setattr(jobs, "CANCEL_SECONDS", 0)
    sim = simulate(Shape(blocks=14))
    sim.workers[0].queues[1].cancel = lambda task: None
    sim.add(TOKENS)
    for seed in range(2):
        sim.add(prompt(2, seed), 15, params={"max_offload_tokens": 0})
    sim.steps(40, release=0)
    assert sim.counts["length"] == 3 and sim.counts["preemptions"]


def test_the_number_of_saves_in_flight_is_bounded(simulate, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_SAVES", 1)
    sim = simulate()
    for tokens in (TOKENS, OTHER):
        sim.add(tokens, 5)
        sim.step(release=0)
    assert sim.counts["dropped_backlog"] == 4


def test_a_reset_of_the_local_cache_succeeds_and_leaves_saves_their_blocks(simulate):
    sim = simulate(Shape(blocks=20))
    sim.add(TOKENS)
    sim.step(release=0)
    assert sim.scheduler.reset_prefix_cache()
    sim.add(OTHER)
    sim.step(release=0)
    sim.drain()
    assert (sim.run(TOKENS), sim.run(OTHER)) == (ALL, ALL)


@pytest.mark.parametrize("clear_on_reset", [True, False])
@pytest.mark.parametrize("stage", ["loading", "loaded", "failed", "aborted"])
def test_a_pause_that_keeps_requests_succeeds_while_a_load_is_parked(
    simulate, stage, clear_on_reset
):
    sim = simulate(options={"clear_on_reset": clear_on_reset})
    sim.run(TOKENS)
    assert sim.scheduler.reset_prefix_cache()
    sim.add(OTHER, 20)
    sim.step(release=0)
    sim.add(TOKENS)
    sim.step(release=0)
    assert sim.scheduler.requests["3"].status == RequestStatus.WAITING_FOR_REMOTE_KVS
    sim.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    if stage == "failed":
        sim.cache.clear()
    if stage == "aborted":
        sim.scheduler.finish_requests("3", RequestStatus.FINISHED_ABORTED)
    elif stage != "loading":
        sim.drain()  # An engine in a process of its own steps until it is idle.
    assert sim.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    sim.scheduler.set_pause_state(PauseState.UNPAUSED)
    sim.drain()
    assert sim.counts["length"] == 3 - (stage == "aborted")
    assert sim.free_blocks == sim.shape.blocks - 1


def test_nothing_is_saved_from_kv_that_a_sleep_has_discarded(simulate):
    sim = simulate(Shape(async_scheduling=True))
    worker = sim.workers[0]
    sim.add(TOKENS, 10)
    sim.steps(9, release=0)  # The fifth chunk is complete, and its save is due at the end.
    sim.scheduler.finish_requests("1", RequestStatus.FINISHED_ABORTED)
    worker.connector.unregister_kv_caches()
    assert not worker.held
    worker.memory.fill_(-7)
    worker.connector.restore_kv_caches()
    sim.handshake()
    sim.drain()
    assert sim.run(sim.add(TOKENS, 10)) >= ALL


def test_workers_attach_and_pin_before_the_first_step(simulate, monkeypatch):
    calls = []
    monkeypatch.setattr(Copier, "prepare", lambda _, cache, wait: calls.append((cache._pool, wait)))
    sim = simulate()
    assert [wait for _, wait in calls] == [True]
    assert (sim.run(TOKENS), sim.run(TOKENS)) == (0, ALL)
    assert len({pool for pool, _ in calls}) == 1, "a second mapping would be pinned again"


def test_a_pool_that_comes_later_is_pinned_in_the_background(simulate, monkeypatch, pool_name):
    waits = []
    monkeypatch.setattr(Copier, "prepare", lambda _, cache, wait: waits.append(wait))
    sim = simulate(options={"size": None})
    with shmcache.create(pool_name, size="16MiB"):
        while sim.cache is None:
            sim.run(OTHER)
        assert (sim.run(TOKENS), sim.run(TOKENS)) == (0, ALL)
    assert waits and not any(waits)


def test_an_engine_runs_uncached_if_one_worker_cannot_copy(simulate, monkeypatch):
    (healthy := simulate(Shape(tp=2))).run(TOKENS)
    openers = iter([_worker.open_copier, lambda *_: Copier([], "none", failure="wrong bytes")])
    monkeypatch.setattr(_worker, "open_copier", lambda *args: next(openers)(*args))
    sim = simulate(Shape(tp=2))
    assert (sim.run(TOKENS), sim.run(OTHER), sim.counts["failed_loads"]) == (0, 0, 0)
    assert healthy.stats()["chunks"] == 10
    assert "worker 1 cannot copy KV: wrong bytes" in warning_in(healthy.side.connection.pool)


def test_a_load_is_reported_to_a_poll_between_steps(simulate):
    sim = simulate()
    sim.run(TOKENS)
    assert sim.scheduler.reset_prefix_cache()
    sim.add(TOKENS)
    sim.step(release=9)
    connector = sim.workers[0].connector
    assert connector.supports_transfer_polling
    assert connector.get_transfer_results(set()).finished_recving == {"2"}
    assert connector.build_connector_worker_meta().ended
    assert not connector.get_transfer_results(set()).finished_recving


@pytest.mark.skipif(not SINCE_0_35, reason="needs vLLM 0.35")
def test_a_load_starts_while_the_batch_is_full_if_vllm_is_told_to_allow_it(simulate):
    def allow(config):
        config.scheduler_config.max_num_inflight_kv_loads = 2

    simulate().run(TOKENS)
    sim = simulate(Shape(max_requests=1), change=allow)
    sim.add(OTHER, 20)
    sim.step(release=9)
    sim.add(prompt(20, "a miss"))
    sim.add(TOKENS)
    sim.steps(3, release=9)
    assert (sim.counts["hit_tokens"], sim.counts["length"]) == (ALL, 0)
    sim.drain()
