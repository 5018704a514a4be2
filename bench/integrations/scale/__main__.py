"""Runs each system with each traffic, routing and size, and prints one table."""

import argparse
import gc
import itertools
import os
import signal
import sys
import tempfile
from pathlib import Path

os.environ["VLLM_LOGGING_LEVEL"] = "CRITICAL"
from tiny_models import write_model

from bench.integrations import scale
from bench.integrations.scale import traffic
from bench.integrations.scale.systems import ENGINE_TOKENS, SYSTEMS

ROUTINGS = "sticky", "round-robin"
#: This share of the requests fills the caches, and is not counted.
WARM_UP = 1 / 3


def measure(host, rows, routing):
    texts, first, sticky = traffic.Texts(), int(len(rows) * WARM_UP), routing == "sticky"
    with host as engines:
        traffic.serve(engines, rows[:first], texts, sticky=sticky)
        tokens, computed = traffic.serve(engines, rows[first:], texts, sticky=sticky)
    gc.collect()
    return f"{1 - computed / tokens:.1%} / {computed / (len(rows) - first):,.0f}"


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def parse_arguments():
    parser = argparse.ArgumentParser(
        "make bench-scale ARGS=",
        description=scale.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--chat", type=Path, help="a trace, such as Mooncake's conversation.jsonl")
    parser.add_argument("--engines", type=int, choices=range(1, 9), default=4)
    parser.add_argument("--chat-requests", type=int, default=600, help="for each engine")
    parser.add_argument("--agent-requests", type=int, default=200, help="for each engine")
    parser.add_argument("--sizes", nargs="+", type=int, choices=range(1, 17), default=(1, 2, 4))
    parser.add_argument("--routings", nargs="+", choices=ROUTINGS, default=ROUTINGS)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    arguments = parser.parse_args()
    if arguments.chat and not arguments.chat.is_file():
        parser.error(f"{arguments.chat} is not a file")
    if any(n < 0 or 0 < n < 3 for n in (arguments.chat_requests, arguments.agent_requests)):
        parser.error("give 3 requests or more, or 0 to leave that traffic out")
    if "shmcache" in arguments.systems and arguments.engines * min(arguments.sizes) < 2:
        parser.error("one engine needs --sizes of 2 or more, since a pool is at least 16 MiB")
    return arguments


def main():
    arguments = parse_arguments()
    count, workloads = arguments.engines, {}
    if arguments.chat and arguments.chat_requests:
        workloads["chat"] = traffic.chat(arguments.chat, count, count * arguments.chat_requests)
    if arguments.agent_requests:
        workloads["agents"] = traffic.agents(count, count * arguments.agent_requests)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the memory is given back
    # The collector would walk every engine's blocks again and again, so it runs only between runs.
    gc.disable()
    gc.freeze()

    print("Each cell gives the share of prompt tokens reused / those computed for each request.\n")
    print_row("traffic", "routing", "cache", *(f"{size}x" for size in arguments.sizes))
    print_row(*["---"] * (3 + len(arguments.sizes)))
    with tempfile.TemporaryDirectory() as folder:
        model = write_model(Path(folder, "llama"))
        for name, routing, system in itertools.product(
            workloads, arguments.routings, arguments.systems
        ):
            sizes = [0] if system == "none" else arguments.sizes
            hosts = (SYSTEMS[system](model, count, size * count * ENGINE_TOKENS) for size in sizes)
            cells = [measure(host, workloads[name], routing) for host in hosts]
            print_row(name, routing, system, *cells * (len(arguments.sizes) // len(cells)))


if __name__ == "__main__":
    main()
