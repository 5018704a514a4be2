"""`shmcache replay`, and traces as people really save them."""

import codecs
import gzip
import io
import json
import random

import pytest
from click.testing import CliRunner

from shmcache._sizing.replay import baselines
from shmcache._sizing.replay.run import pool_hits
from shmcache._sizing.replay.trace import TraceError, read_trace
from shmcache.cli import main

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
    return read_trace(io.BytesIO(data), "trace", 512)


@pytest.mark.parametrize("form", SAVED)
def test_trace_reads_the_same_however_it_was_saved(form):
    assert read(SAVED[form]).requests == [[0, 1, 2], [0, 1], [0, 1, 2, 3]]


def test_equal_ids_after_different_prefixes_are_different_blocks():
    assert read(b'{"hash_ids": [1, 9]}\n{"hash_ids": [2, 9]}').unique_blocks == 4


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"hash_ids": [0, 1', "not JSON"),
        ("[0, 1]", "no hash_ids"),
        ('{"hash_ids": [0, null]}', "list of integers"),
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


def test_baselines_on_a_loop_that_is_one_block_too_long():
    requests = [[0], [1], [2]] * 4
    assert baselines.lru(requests, 2) == 0
    assert baselines.optimum(requests, 2) == 5
    assert baselines.lru(requests, 3) == baselines.arc(requests, 3) == 9


def test_arc_keeps_what_returned_through_a_scan():
    requests = [[0], [0], *([block] for block in range(1, 20)), [0]]
    assert (baselines.lru(requests, 4), baselines.arc(requests, 4)) == (1, 2)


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
    assert json.loads(replay("-", "--json", input=SAVED["gzip"]).stdout)["requests"] == 3


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--sizes", "5"], "did you mean 5%"),
        (["--sizes", "64GiB"], "--model"),
        (["--sizes", "0%"], "not a share"),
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
    assert pool_hits([[0, 1], [0, 1]], 2) == 2
