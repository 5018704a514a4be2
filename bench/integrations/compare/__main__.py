"""Runs each system with each layout of engines, and prints one table."""

from __future__ import annotations

import argparse
import os
import signal
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from engines import Engine, Result, assert_same_output
from tiny_models import write_model

from bench.integrations import compare
from bench.integrations.compare import chats
from bench.integrations.compare.chats import Traffic, Turn
from bench.integrations.compare.systems import MAX_PROMPT_TOKENS, SYSTEMS, TOKEN_BYTES, Setup

MEMORY_MIB = 48, 256
SEEDS = 0, 1, 2
ENGINE = {
    "max_model_len": MAX_PROMPT_TOKENS - 128,
    # An engine's own prefix cache is on, and holds about four chats, as on a busy GPU.
    "kv_cache_memory_bytes": MAX_PROMPT_TOKENS * TOKEN_BYTES,
    "disable_log_stats": True,
}
QUIET = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "LMCACHE_LOG_LEVEL": "ERROR",
    "LMCACHE_DISABLE_BANNER": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "PYTHONWARNINGS": "ignore",
}


@dataclass(frozen=True)
class Layout:
    engines: int
    #: Chooses an engine, given a request's place in the traffic and its turn.
    route: Callable[[int, Turn], int]


ONE_ENGINE = Layout(1, lambda place, turn: 0)
ROUND_ROBIN = Layout(2, lambda place, turn: place % 2)
STICKY = Layout(2, lambda place, turn: turn.seat % 2)
COLUMNS = "one engine", "after its restart", "two, round-robin", "two, sticky"


class Benchmark:
    def __init__(self, model: str, traffic: Traffic, *, no_model: bool) -> None:
        self._model, self._traffic, self._no_model = model, traffic, no_model
        #: The first answer to each prompt. By default it is that of an engine with no connector.
        self._expected: dict[tuple[int, ...], Result] = {}

    def measure(self, system: str, memory: int) -> list[float]:
        """The share of prompt tokens that were not computed, for each of `COLUMNS`."""
        shares = []
        for layout in ONE_ENGINE, ROUND_ROBIN, STICKY:
            with SYSTEMS[system](memory, layout.engines) as setup:
                shares.append(self._serve(setup, layout, self._traffic.turns, chats.WARM_UP))
                if layout is ONE_ENGINE:
                    shares.append(self._serve(setup, layout, self._traffic.after_restart, 0))
        return shares

    def _serve(self, setup: Setup, layout: Layout, turns: Sequence[Turn], warm_up: int) -> float:
        reused = []
        with self._start(setup, layout.engines) as engines:
            for place, turn in enumerate(turns):
                (result,) = engines[layout.route(place, turn)].generate([turn.prompt], 1)
                expected = self._expected.setdefault(tuple(turn.prompt), result)
                assert_same_output([result], [expected])
                reused.append(result.cached)
                setup.after_request()
        return sum(reused[warm_up:]) / sum(len(turn.prompt) for turn in turns[warm_up:])

    @contextmanager
    def _start(self, setup: Setup, count: int) -> Iterator[list[Engine]]:
        with ExitStack() as stack:
            yield [stack.enter_context(closing(self._engine(setup))) for _ in range(count)]

    def _engine(self, setup: Setup) -> Engine:
        if self._no_model:
            # This imports vLLM, which real engines do only in their own processes.
            from bench.integrations.compare.no_model import SimulatedEngine

            return SimulatedEngine(self._model, setup.transfer)
        arguments = ENGINE | {"kv_transfer_config": setup.transfer, "use_tqdm_on_load": False}
        return Engine(self._model, **arguments)


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def summarise(shares: Sequence[float]) -> str:
    """The mean over the seeds, and each seed's own share."""
    each = ", ".join(f"{share * 100:.0f}" for share in shares)
    return f"{statistics.mean(shares):.1%} ({each})"


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        "make bench-compare ARGS=",
        description=compare.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--mib", nargs="+", type=int, default=MEMORY_MIB, help="total host memory")
    parser.add_argument("--requests", type=positive, default=160, help="counted after the warm-up")
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS, help="one run for each")
    parser.add_argument("--no-model", action="store_true", help="run only vLLM's scheduler")
    arguments = parser.parse_args()
    if arguments.no_model and not all(name.startswith("shmcache") for name in arguments.systems):
        parser.error("--no-model needs --systems shmcache, since the others need real workers")
    if min(arguments.mib) < 24:
        parser.error("--mib must be 24 or more, so that each tier holds the longest prompt")
    os.environ.update(QUIET)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the memory is given back

    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder, "llama"))
        benchmarks = [
            Benchmark(model, chats.generate(arguments.requests, seed), no_model=arguments.no_model)
            for seed in arguments.seeds
        ]
        print_row("cache", "MiB", *COLUMNS)
        print_row(*["---"] * (2 + len(COLUMNS)))
        for system in arguments.systems:
            for mib in [0] if system == "none" else arguments.mib:
                runs = [benchmark.measure(system, mib << 20) for benchmark in benchmarks]
                print_row(system, str(mib), *map(summarise, zip(*runs, strict=True)))


if __name__ == "__main__":
    main()
