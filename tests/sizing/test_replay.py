"""`shmcache replay` and the policies that it compares."""

import gzip
import json
import os
import random
import subprocess
import sys

import pytest
from click.testing import CliRunner

from shmcache._pool.replay import arc_hits, lru_hits, optimum_hits
from shmcache._sizing.replay.run import pool_hits
from shmcache._sizing.replay.trace import Trace
from shmcache.cli import main


def test_baselines_on_a_loop_that_is_one_block_too_long():
    loop = Trace.of([[0], [1], [2]] * 4).instant
    assert lru_hits(loop, 2) == 0
    assert optimum_hits(loop, 2) == 5
    assert lru_hits(loop, 3) == arc_hits(loop, 3) == 9


def test_arc_keeps_what_returned_through_a_scan():
    scan = Trace.of([[0], [0], *([block] for block in range(1, 20)), [0]]).instant
    assert (lru_hits(scan, 4), arc_hits(scan, 4)) == (1, 2)


def test_baselines_keep_their_hits_on_fixed_traffic():
    rng, prompts, capacities = random.Random(0), [[0]], [1, 2, 7, 30, 100, 400, 5000]
    for _ in range(600):
        head = rng.choice(prompts[-40:])[: rng.randrange(30)]
        prompts.append(head + [rng.randrange(3) for _ in range(rng.randint(1, 6))])
    traffic, policies = Trace.of(prompts).instant, (lru_hits, arc_hits, optimum_hits)
    hits = [[policy(traffic, capacity) for capacity in capacities] for policy in policies]
    # These come from a separate implementation of the three policies, in Python.
    assert hits == [
        [466, 753, 1186, 2392, 4411, 5848, 5900],
        [466, 793, 1542, 2943, 4552, 5773, 5900],
        [466, 753, 1190, 3219, 5611, 5900, 5900],
    ]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def timed(start, end, ids, **fields):
    return {"timestamp": start, "duration_ms": end - start, "hash_ids": ids, **fields}


def ratios(text, *flags):
    result = replay("-", "--json", *flags, input=text)
    return json.loads(result.stdout)["sizes"][0]["hit_ratio"]


def test_running_request_does_not_push_out_a_waiting_conversation():
    waiting, running = [1, 2, 3, 4], [5, 6, 7, 8]
    text = lines(timed(0, 1, waiting), timed(2, 9, running), timed(3, 4, waiting))
    hits = ratios(text, "--sizes", "50%")
    assert (hits["shmcache"], hits["lru_timed"], hits["lru"]) == (1 / 3, 1 / 3, 0)


def test_twin_hits_at_once_while_there_is_room():
    hits = ratios(lines(timed(0, 9, [1, 2]), timed(1, 9, [1, 2])), "--sizes", "100%")
    assert (hits["shmcache"], hits["lru_timed"]) == (0.5, 0.5)


def test_timed_lru_is_shown_only_for_a_trace_with_durations():
    assert "timed LRU" in replay("-", input=lines(timed(0, 1, [1]))).stdout
    untimed = lines({"timestamp": 0, "hash_ids": [1]}, {"timestamp": 1, "hash_ids": [1]})
    assert "timed" not in replay("-", input=untimed).stdout
    assert ratios(untimed)["lru_timed"] == ratios(untimed)["lru"] == 0.5


def test_files_of_several_engines_are_merged(tmp_path):
    (first := tmp_path / "a.jsonl").write_text(lines(timed(4, 5, [2]), timed(0, 1, [1])))
    (second := tmp_path / "b.jsonl").write_text(lines(timed(2, 3, [1]), timed(6, 7, [2])))
    report = json.loads(replay(first, second, "--sizes", "50%", "--json").stdout)
    assert (report["trace"], report["requests"]) == ("a.jsonl, b.jsonl", 4)
    assert report["sizes"][0]["hit_ratio"]["lru"] == 0.5


def test_unknown_value_warns_and_leaves_the_json_whole():
    result = replay("-", "--json", input=lines(timed(0, 1, [1], finish_reason="content_filter")))
    assert (result.exit_code, json.loads(result.stdout)["requests"]) == (0, 1)
    assert "warning: " in result.stderr
    assert "line 1 has 'content_filter'" in result.stderr


def test_endless_line_is_an_error_within_little_memory():
    limit = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))"
    command = [sys.executable, "-c", f"{limit}; from shmcache.cli import main; main()"]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [*command, "replay", "/dev/zero"], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 1
    assert done.stderr.startswith("error: zero, line 1: longer than")


@pytest.fixture
def trace(tmp_path):
    rng = random.Random(0)
    documents = [rng.randrange(100) for _ in range(500)]
    lines = (json.dumps({"hash_ids": [*range(d * 10, d * 10 + 10)]}) for d in documents)
    (path := tmp_path / "trace.jsonl").write_text("\n".join(lines))
    return path


@pytest.fixture
def model(tmp_path):
    config = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
    config |= {"hidden_size": 4096, "torch_dtype": "bfloat16"}
    (path := tmp_path / "config.json").write_text(json.dumps(config))
    return path


def replay(*arguments, **options):
    return CliRunner().invoke(main, ["replay", *map(str, arguments)], **options)


def test_json_has_each_policy_at_each_size(trace):
    report = json.loads(replay(trace, "--sizes", "100%,30%", "--workers", 4, "--json").stdout)
    small, whole = (size["hit_ratio"] for size in report["sizes"])
    repeats = 1 - report["unique_blocks"] / report["blocks"]
    for policy in ("shmcache", "lru", "arc", "optimum"):
        assert whole[policy] == pytest.approx(repeats)
        assert 0.2 < small[policy] <= small["optimum"] < repeats
    assert small["private"] < small["shmcache"] / 2


def test_model_puts_sizes_in_memory_in_the_table_and_the_plot(trace, model, tmp_path):
    result = replay(trace, "--model", model, "--sizes", "8GiB,16 Gi", "--plot", tmp_path / "a.svg")
    assert [line.split()[1:4] for line in result.stdout.splitlines()[2:]] == [
        ["128", "8", "GiB"],
        ["256", "16", "GiB"],
    ]
    assert "16 GiB" in (tmp_path / "a.svg").read_text()


def test_trace_may_come_from_standard_input():
    zipped = gzip.compress(lines(*[{"hash_ids": [0]}] * 3).encode())
    assert json.loads(replay("-", "--json", input=zipped).stdout)["requests"] == 3


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--sizes", "5"], "did you mean 5%"),
        (["--sizes", "64GiB"], "--model"),
        (["--sizes", "0%"], "not a share"),
        (["--sizes", "1 5%"], "not a share"),
        (["--plot", "picture"], ".png"),
        (["--kv-dtype", "fp8"], "needs --model"),
    ],
)
def test_bad_usage_says_what_to_do(trace, flags, advice):
    result = replay(trace, *flags)
    assert result.exit_code == 2
    assert advice in result.output


def test_replay_runs_on_a_python_without_memfd_create(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    assert pool_hits(Trace.of([[0, 1], [0, 1]]), 2) == 2


def test_sessions_replay_as_their_whole_prompts_do():
    rng, histories, turns, whole = random.Random(0), {}, [], []
    for _ in range(400):
        session, ids = rng.randrange(30), [rng.randrange(2) for _ in range(rng.randint(1, 4))]
        histories[session] = histories.get(session, []) + ids
        turns.append({"session_id": session, "hash_ids": ids})
        whole.append({"hash_ids": histories[session]})
    flags = "-", "--json", "--session-rows", "deltas", "--workers", 2
    of_turns, of_whole = (replay(*flags, input=lines(*rows)).stdout for rows in (turns, whole))
    assert json.loads(of_turns) == json.loads(of_whole)


def peak_mib(path):
    show = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    program = f"{show}; from shmcache.cli import main; main()"
    command = [sys.executable, "-c", program, "replay", path, "--sizes", "1%"]
    status = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def test_long_session_takes_little_more_memory_than_a_short_one(tmp_path):
    row = {"session_id": "a", "input_length": 512}
    (short := tmp_path / "short").write_text(lines(row))
    (long := tmp_path / "long").write_text(lines(*[row] * 4000))
    assert peak_mib(long) - peak_mib(short) < 16


@pytest.mark.parametrize("flags", [[], ["-", "--plot"], ["-", "--sizes"], ["-", "--model"]])
def test_name_is_shown_without_its_escape_codes(flags):
    result = replay(
        *flags, "no\x1b]0;title\x07\x1b[2J\rname", input=lines({"hash_ids": [0]}), color=True
    )
    assert result.exit_code
    assert "no\\x1b]0;title" in result.stderr
    assert result.stderr.replace("\n", "").isprintable()
