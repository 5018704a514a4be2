"""A recorded trace holds no token, stays within its limit, and never holds up the engine."""

import json
import threading

import pytest
from simulation import CHUNK, Shape
from support import eventually
from tiny_models import prompt
from vllm.v1.request import RequestStatus

from shmcache._sizing.replay.run import replay
from shmcache._sizing.replay.trace import read_trace
from shmcache.integrations.vllm._scheduler import trace
from shmcache.integrations.vllm._scheduler.trace import RecordedRequest, TraceRecorder

REQUEST = RecordedRequest(1000.0, 2.5, "tool_calls", 600, "model/1", [b"first", b"second"])


def rows_of(folder, *requests, limit=1 << 30):
    recorder = TraceRecorder(str(folder), 256, limit)
    for request in requests:
        recorder.record(request)
    recorder.close()
    eventually(lambda: not recorder.recording)
    return [json.loads(line) for line in recorder.path.read_text().splitlines()]


def test_a_row_has_times_lengths_and_one_id_for_each_chunk(tmp_path):
    row, aborted = rows_of(tmp_path / "new", REQUEST, REQUEST._replace(finish_reason=None))
    assert len(set(row.pop("hash_ids"))) == 2
    assert row == {
        "timestamp": 1_000_000,
        "duration_ms": 2500,
        "finish_reason": "tool_calls",
        "block_tokens": 256,
        "input_length": 600,
    }
    assert "finish_reason" not in aborted


def test_ids_agree_only_within_one_folder_and_one_namespace(tmp_path):
    def ids(folder, request=REQUEST):
        return set(rows_of(tmp_path / folder, request)[0]["hash_ids"])

    assert ids("a") == ids("a")
    assert ids("a").isdisjoint(ids("b") | ids("a", REQUEST._replace(namespace="model/2")))


def test_all_the_traces_in_a_folder_stay_within_the_limit(tmp_path, caplog):
    counts = [len(rows_of(tmp_path, *[REQUEST] * 4, limit=1000)) for _ in range(3)]
    assert counts == [4, 2, 0]
    assert sum(path.stat().st_size for path in tmp_path.glob("*.jsonl")) <= 1000
    assert "reached the limit of 1000 bytes" in caplog.text


def test_a_stalled_disk_costs_rows_and_no_waiting(tmp_path, monkeypatch, caplog):
    resume = threading.Event()
    monkeypatch.setattr(trace, "_MAX_WAITING", 3)
    monkeypatch.setattr(TraceRecorder, "_used_bytes", lambda self: resume.wait(60))
    recorder = TraceRecorder(str(tmp_path), 256, 1 << 30)
    for _ in range(100):
        recorder.record(REQUEST)
    resume.set()
    recorder.close()
    eventually(lambda: not recorder.recording)
    assert len(recorder.path.read_text().splitlines()) in (3, 4)
    assert caplog.text.count("lacks some requests") == 1


@pytest.mark.parametrize(("name", "folder"), [("file", "file"), (".salt", ".")])
def test_a_folder_that_cannot_be_used_is_an_error_at_once(tmp_path, name, folder):
    (tmp_path / name).write_text("something else")
    with pytest.raises(ValueError, match=f"a trace cannot be recorded in .*{name}"):
        TraceRecorder(str(tmp_path / folder), 256, 1 << 30)


def test_replay_predicts_what_the_connector_reuses_of_answers_and_tails(simulate, tmp_path):
    sim = simulate(options={"trace_dir": str(tmp_path)})
    tokens, ends = prompt(2 * CHUNK + 3, "first"), []
    for turn, answer in enumerate([2 * CHUNK, 1, 3, CHUNK, 1]):
        assert sim.scheduler.reset_prefix_cache()
        whole = sim.add(tokens, answer)
        sim.drain()
        ends.append(len(whole) - 1)
        tokens = whole + prompt(2, turn)
    reused = sum(ends[:-1])
    assert sim.counts["hit_tokens"] == reused
    sim.close()
    (path,) = tmp_path.glob("*.jsonl")
    with path.open("rb") as file:
        recorded = read_trace(file, path.name)
    assert round(replay(recorded, [100])[0].with_tails * recorded.tokens) == reused


def test_a_row_has_no_more_of_an_answer_than_may_be_saved(simulate, tmp_path):
    sim = simulate(options={"trace_dir": str(tmp_path)})
    for most in 0, 2 * CHUNK + 1:
        sim.run(prompt(CHUNK + 3, "first"), 3 * CHUNK, params={"max_offload_tokens": most})
    sim.run(prompt(CHUNK + 3, "first"), 3 * CHUNK)
    sim.close()
    (path,) = tmp_path.glob("*.jsonl")
    rows = list(map(json.loads, path.read_text().splitlines()))
    ends = [(len(row.get("output_hash_ids", ())), row.get("tail_tokens")) for row in rows]
    assert ends == [(0, None), (1, 1), (3, 2)]


def test_a_request_that_is_aborted_just_after_its_preemption_has_no_answer(simulate, tmp_path):
    sim = simulate(Shape(async_scheduling=True), {"trace_dir": str(tmp_path)})
    sim.add(prompt(CHUNK + 3, "first"), 5 * CHUNK)
    sim.steps(4 * CHUNK, release=100)
    sim.scheduler._preempt_request(request := sim.scheduler.running.pop(), 0.0)
    assert request.num_computed_tokens < request.num_in_flight_tokens
    sim.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
    sim.drain()
    sim.close()
    (path,) = tmp_path.glob("*.jsonl")
    assert not json.loads(path.read_text()).keys() & {"output_hash_ids", "tail_tokens"}
