"""Traces as people and their tools really save them."""

import codecs
import gzip
import io
import json

import pytest

from shmcache._pool.prefix_usage import Usage
from shmcache._sizing.replay.rows import TraceError
from shmcache._sizing.replay.run import Outcome, replay
from shmcache._sizing.replay.trace import read_trace, read_traces

LINES = [
    '{"timestamp": 0, "input_length": 1536, "hash_ids": [0, 1, 2]}',
    '{"timestamp": 1, "input_length": 1100, "hash_ids": [0, 1, 7]}',
    '{"timestamp": 2, "input_length": 2048, "hash_ids": [0, 1, 2, 3]}',
]
TEXT = "\n".join(LINES)
SAVED = {
    "plain": TEXT.encode(),
    "crlf": "\r\n".join([*LINES, ""]).encode(),
    "blank lines": ("\n \n" + "\n\n".join(LINES) + "\n\n").encode(),
    "byte-order mark": codecs.BOM_UTF8 + TEXT.encode(),
    "numbers with a point": TEXT.replace("[0, 1, 2]", "[0.0, 1.0, 2.0]").encode(),
    "utf-16": TEXT.encode("utf-16"),
    "gzip": gzip.compress(codecs.BOM_UTF8 + TEXT.encode()),
    "joined gzips": b"".join(gzip.compress(line.encode() + b"\n") for line in LINES),
}


def read(data):
    return read_trace(io.BytesIO(data), "trace")


def read_rows(*files, **options):
    texts = ["".join(json.dumps(row) + "\n" for row in rows) for rows in files]
    return read_traces([(io.BytesIO(text.encode()), "trace") for text in texts], **options)


def requests(trace):
    blocks = trace.instant.blocks.tolist()
    return [blocks[start : start + length] for start, length, *_ in trace.instant.events.tolist()]


@pytest.mark.parametrize("form", SAVED)
def test_trace_reads_the_same_however_it_was_saved(form):
    assert requests(read(SAVED[form])) == [[0, 1, 2], [0, 1], [0, 1, 2, 3]]


def test_equal_ids_after_different_prefixes_are_different_blocks():
    assert read(b'{"hash_ids": [1, 9]}\n{"hash_ids": [2, 9]}').unique_blocks == 4


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"hash_ids": [0, 1', "not JSON"),
        ("[0, 1]", "no hash_ids"),
        ('{"hash_ids": [0, null]}', "list of integers"),
        ('{"hash_ids": [0, true]}', "list of integers"),
        ('{"input_length": 1e18}', "too many"),
        ('{"hash_ids": [0], "block_tokens": 0}', "whole number"),
        ('{"hash_ids": [0], "input_length": "512"}', "whole number"),
        ('{"hash_ids": [0, 1, 2, 3], "input_length": 64}', "--block-tokens"),
    ],
)
def test_bad_line_is_named_with_its_cause(line, cause):
    with pytest.raises(TraceError, match=f"line 5: .*{cause}"):
        read(f"{TEXT}\n\n{line}\n".encode())


def test_empty_and_cut_files_are_errors():
    with pytest.raises(TraceError, match="no request"):
        read(b"\n")
    with pytest.raises(TraceError, match="cannot be read"):
        read(SAVED["gzip"][:-12])


def test_ids_of_every_type_and_size_are_told_apart():
    ids = [7, "7", -7, 2**63, 2**64 - 1, 2**256, 2**256 + 2**61 - 1]
    trace = read_rows(
        [{"hash_ids": [id_, 0]} for id_ in ids] + [{"hash_ids": [id_]} for id_ in ids]
    )
    assert trace.unique_blocks == 2 * len(ids)


def test_file_that_is_still_being_written_loses_only_its_last_line():
    trace = read(TEXT.encode()[:-9])
    assert requests(trace) == [[0, 1, 2], [0, 1]]
    assert trace.warnings == ("trace: the last line is cut short, and is left out (line 3)",)


def test_rows_written_as_requests_end_are_put_in_order_of_time():
    rows = [
        {"timestamp": 5, "duration_ms": 0, "hash_ids": [2], "finish_reason": "length"},
        {"timestamp": 0, "duration_ms": 9.5, "hash_ids": [1, 1], "finish_reason": "tool_calls"},
        {"timestamp": 7, "hash_ids": [3, 3, 3]},
    ]
    assert read_rows(rows).timed.events[["length", "usage"]].tolist() == [
        (2, Usage.IN_USE),
        (1, Usage.IN_USE),
        (1, Usage.ENDED),
        (3, Usage.PLAIN),
        (2, Usage.ENDED_IN_TOOL_CALL),
    ]


def test_one_plain_file_keeps_its_order_whatever_its_timestamps():
    rows = [{"timestamp": 5, "hash_ids": [1]}, {"timestamp": 0, "hash_ids": [2, 2]}]
    assert requests(read_rows(rows)) == [[0], [1, 2]]
    assert requests(read_rows(rows[:1], rows[1:])) == [[0, 1], [2]]


def test_file_with_no_timestamps_follows_the_one_before():
    trace = read_rows([{"timestamp": 5, "hash_ids": [1]}], [{"hash_ids": [2, 2]}])
    assert requests(trace) == [[0], [1, 2]]
    assert "no timestamp" in trace.warnings[0]


@pytest.mark.parametrize(
    "fields",
    [
        {"timestamp": "2026-01-01T00:00:00Z"},
        {"timestamp": float("nan")},
        {"timestamp": 0, "duration_ms": -1},
        {"timestamp": 0, "duration_ms": float("inf")},
        {"duration_ms": 5},
        {"finish_reason": "abort"},
        {"finish_reason": ["stop"]},
        {"context_mode": "other"},
    ],
)
def test_value_that_is_not_understood_gives_one_warning(fields):
    trace = read_rows([{"hash_ids": [0]} | fields] * 3)
    assert (trace.requests, trace.has_durations) == (3, False)
    (warning,) = trace.warnings
    assert f"{[*fields][-1]} is ignored" in warning
    assert warning.endswith("and 2 more)")


def test_rows_may_give_the_block_size_but_only_one():
    row = {"block_tokens": 16, "input_length": 40, "hash_ids": [1, 2]}
    assert (read_rows([row]).block_tokens, read_rows([row]).blocks) == (16, 2)
    with pytest.raises(TraceError, match="is 16, but --block-tokens says 32"):
        read_rows([row], block_tokens=32)
    with pytest.raises(TraceError, match="is 8, but line 1 of trace has 16"):
        read_rows([row], [row | {"block_tokens": 8}])


def test_blocks_that_no_id_covers_are_new():
    partial, bare = {"input_length": 1600, "hash_ids": [4]}, {"input_length": 600}
    trace = read_rows([partial, bare, {"text_input": "Hello"}, partial, bare | {"hash_ids": None}])
    assert requests(trace) == [[0, 1, 2], [3], [0, 4, 5], [6]]
    assert ["line 1" in trace.warnings[0], "line 3" in trace.warnings[1]] == [True, True]


def test_file_with_no_ids_and_no_sessions_is_an_error():
    with pytest.raises(TraceError, match="line 1: no hash_ids"):
        read_rows([{"input_length": 1024}])


def turn(session, ids, **fields):
    return {"session_id": session, "input_length": 512 * len(ids), "hash_ids": ids, **fields}


def test_session_rows_add_to_their_conversation():
    rows = [turn("a", [1]), turn("b", [1]), turn("a", [2]), turn("b", [3]), turn("a", [4])]
    assert requests(read_rows(rows)) == [[0], [0], [0, 1], [0, 2], [0, 1, 3]]


def test_live_response_is_part_of_the_next_prompt_and_of_no_other_session():
    rows = [turn(name, [id_], output_length=600) for name in "ab" for id_ in (1, 2)]
    assert requests(read_rows(rows)) == [[0], [0, 1, 2], [0], [0, 3, 4]]


def test_sessions_need_no_ids():
    rows = [{"session_id": "a", "input_length": 300, "output_length": 40}] * 4
    assert requests(read_rows(rows)) == [[0], [0], [0, 1]]


def test_sessions_that_are_listed_one_by_one_interleave_by_their_delays():
    rows = [turn("a", [1], timestamp=0), turn("a", [2], delay=50)]
    rows += [turn("b", [3], timestamp=10), turn("b", [4], delay=5)]
    assert requests(read_rows(rows)) == [[0], [1], [1, 2], [0, 3]]


def test_session_rows_that_hold_whole_prompts_are_read_so():
    growing, other = [turn("a", [1]), turn("a", [1, 2])], [turn("a", [1]), turn("a", [2])]
    assert requests(read_rows(growing)) == [[0], [0, 1]]
    assert requests(read_rows(growing, session_rows="deltas")) == [[0], [0, 1, 2]]
    assert requests(read_rows(other, session_rows="whole")) == [[0], [1]]
    declared = [row | {"context_mode": "message_array_with_responses"} for row in other]
    assert requests(read_rows(declared)) == [[0], [1]]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_length": 2e9}, "line 1: input_length is 2,000,000,000 tokens"),
        ({"session_id": 1, "output_length": 2e9}, "line 1: output_length is 2,000,000,000 tokens"),
        ({"input_length": 16e6, "block_tokens": 16}, "line 17: .* 16,999,983 blocks that no"),
    ],
)
def test_absurd_length_is_refused_with_its_line_and_the_limit(row, cause):
    with pytest.raises(TraceError, match=f"{cause}.*the limit is 16,777,216"):
        read_rows([{"hash_ids": [number]} | row for number in range(200)])


def test_session_too_long_to_replay_is_refused_with_its_line_and_the_limit():
    with pytest.raises(TraceError, match=r"line 2072: .* the limit is 2,147,483,647"):
        read_rows([{"session_id": 1, "input_length": 512_000}] * 3000)


def test_turns_of_a_session_share_one_list_of_blocks():
    trace = read_rows([turn("a", [number]) for number in range(5000)])
    assert (trace.blocks, len(trace.instant.blocks)) == (5000 * 5001 // 2, 5000)


def test_turns_whose_timestamps_run_backwards_keep_their_history():
    rows = [turn("a", [1], timestamp=9), turn("a", [2], timestamp=0), turn("a", [3], timestamp=5)]
    assert requests(read_rows(rows)) == [[0, 1], [0, 1, 2], [0]]


def recorded(second, ids, extra=0, answer=(), tail=0):
    """A request of one second, whose prompt has `extra` tokens after its blocks of 10."""
    return {
        "timestamp": 2000 * second,
        "duration_ms": 1000,
        "block_tokens": 10,
        "input_length": 10 * len(ids) + extra,
        "hash_ids": list(ids),
        "output_hash_ids": list(answer),
        "tail_tokens": tail,
    }


def reused_tokens(rows, room):
    trace = read_rows(rows)
    (outcome,) = replay(trace, [room])
    return round(outcome.with_tails * trace.tokens)


def test_an_answers_blocks_hit_in_the_next_turn_under_every_policy():
    trace = read_rows([recorded(0, [0], 5, answer=[1, 2]), recorded(1, [0, 1, 2, 3])])
    assert replay(trace, [100]) == [Outcome(100, *[3 / 5] * 5)]


def test_an_answer_that_was_given_before_is_no_hit():
    trace = read_rows([recorded(second, [0], 5, answer=[1, 2]) for second in range(2)])
    assert replay(trace, [100]) == [Outcome(100, *[1 / 2] * 5)]


@pytest.mark.parametrize(
    ("later", "tokens"),
    [
        ([recorded(1, [0, 1, 2])], 24),
        ([recorded(1, [0, 1], 6, tail=7), recorded(2, [0, 1], 9)], 24 + 27),
        ([recorded(1, [0, 1], 3)], 20),
        ([recorded(1, [0, 8, 9])], 10),
        ([recorded(1, [0, 1, 2]), recorded(2, [0, 1, 3])], 24 + 20),
        ([recorded(1, [0], 2, tail=3), recorded(2, [0, 5])], 10 + 10),
    ],
    ids=["next turn", "short turns", "too short", "stripped", "second branch", "shared parent"],
)
def test_a_tail_serves_only_its_conversations_next_turn(later, tokens):
    assert reused_tokens([recorded(0, [0], 5, answer=[1], tail=4), *later], 100) == tokens


def test_a_prompt_with_no_full_block_still_leaves_its_answer():
    assert reused_tokens([recorded(0, [], 5, answer=[0], tail=4), recorded(1, [0, 1])], 100) == 14


@pytest.mark.parametrize(("blocks", "tail"), [(15, 0), (16, 4)])
def test_a_full_pool_takes_a_tail_only_after_a_long_chain(blocks, tail):
    rows = [recorded(0, range(100, 140)), recorded(1, range(blocks), 4, tail=4)]
    rows[1]["duration_ms"] = None  # The pool may decline a request that has ended, but not this.
    assert reused_tokens([*rows, recorded(2, range(blocks + 1))], 40) == 10 * blocks + tail


def test_an_outgrown_tail_gives_its_room_back():
    rows = [recorded(n, range(n + 1), 4, tail=4) for n in range(10)]
    assert reused_tokens(rows, 12) == reused_tokens(rows, 100) == sum(range(14, 104, 10))


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ({"tail_tokens": 10}, "tail_tokens is 10, but must be less than 10"),
        ({"tail_tokens": -1}, "tail_tokens must be a whole number"),
        ({"output_hash_ids": [None]}, "output_hash_ids must be a list"),
    ],
)
def test_a_wrong_answer_or_tail_is_an_error_that_names_it(field, cause):
    with pytest.raises(TraceError, match=f"line 1: {cause}"):
        read_rows([recorded(0, [0]) | field])
