"""The benchmark runs, tidies up, and gives no figure for a store that gets the bytes wrong."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT))

from bench.client import payload, targets  # noqa: E402
from bench.client.operations import Client  # noqa: E402
from bench.client.parts import PARTS  # noqa: E402
from bench.client.peers.shm import ShmCache  # noqa: E402
from bench.client.results import Results  # noqa: E402
from bench.client.timing import Figure, Round, alternate  # noqa: E402

SIZE = 64 * payload.KIB


def test_a_quick_run_writes_every_output_and_names_the_peers_that_it_skips(tmp_path):
    pytest.importorskip("torch")
    folders = set(Path("/dev/shm").glob("bench-*"))
    subprocess.run(
        [
            sys.executable,
            "-m",
            "bench.client",
            "--quick",
            "--out",
            tmp_path,
            "--installed",
            tmp_path,
        ],
        cwd=ROOT,
        env=os.environ | {"SHMCACHE_COPY_THREADS": "2"},
        check=True,
        timeout=900,
    )
    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results["figures"]) == list(PARTS)
    missing = {"LMDB", "LMCache in-process", "LMCache server", "Mooncake"}
    assert set(results["skipped"]) - {"Valkey"} == missing
    judged = {(target["operation"], target["against"]) for target in results["targets"]}
    assert {("put, 2 MiB", "memcpy"), ("get_into, 32 MiB", "bare loop")} <= judged
    assert not any(against in missing for _, against in judged)
    assert "Skipped LMDB: it is not installed" in (tmp_path / "results.md").read_text("utf-8")
    assert "get_into, 2 MiB" in (tmp_path / "results.svg").read_text("utf-8")
    assert set(Path("/dev/shm").glob("bench-*")) <= folders


class FlipsABit(ShmCache):
    def get(self, pairs):
        copied = super().get(pairs)
        self.memory[3 * SIZE - 1] ^= 1
        return copied


class CopiesNothing(ShmCache):
    def get(self, pairs):
        return sum(1 for _ in pairs)


class MixesUpKeys(ShmCache):
    def get(self, pairs):
        return super().get((self.key(0), place) for _, place in pairs)


class Misses(ShmCache):
    def get(self, pairs):
        return super().get((b"absent", place) for _, place in pairs)


@pytest.mark.parametrize("faulty", [FlipsABit, CopiesNothing, MixesUpKeys, Misses])
def test_a_store_that_gets_bytes_wrong_is_caught(cache, pool_name, faulty):
    writer, reader = (Client(ShmCache, pool_name, 4 * SIZE) for _ in range(2))
    writer.expect(SIZE)
    reader.expect(SIZE)
    assert writer.put(range(4)).nbytes == reader.get(range(4)).nbytes == 4 * SIZE
    reader.store.__class__ = faulty
    with pytest.raises(payload.WrongBytes):
        reader.get(range(4))


def test_each_rival_has_a_turn_in_each_round_and_they_take_turns_to_go_first():
    turns = []
    rivals = {name: lambda _, name=name: turns.append(name) or Round(1, 1) for name in "abc"}
    assert [len(rounds) for rounds in alternate(rivals, 3).values()] == [3, 3, 3]
    assert "".join(turns) == "abc" + "bca" + "cab"


def test_a_target_is_judged_against_the_best_rival_whichever_way_the_unit_runs():
    times = {"shmcache": 1, "LMDB": 1.5, "Valkey": 25, "Mooncake": 80}
    rates = {"shmcache": 12, "LMDB": 6, "Valkey": 8}
    figures = [Figure("key in cache", name, value, "µs") for name, value in times.items()]
    figures += [Figure("put, 2 MiB", name, value, "GB/s") for name, value in rates.items()]
    verdicts = targets.judge(Results(figures={"compare": figures}))
    assert [(each.against, round(each.reached, 6), each.met) for each in verdicts] == [
        ("LMDB", 1.5, False),
        ("Valkey", 25, True),
        ("Valkey", 1.5, True),
    ]
