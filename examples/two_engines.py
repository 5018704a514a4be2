"""Two `vllm serve` processes share KV through one pool.

A long prompt goes to the first engine, then to the second, then to the first again after it has
been killed and restarted. Run it where vLLM and shmcache are installed:

    python examples/two_engines.py [MODEL]

With no GPU, `make example-vllm` builds vLLM for the CPU and runs it. Everything that it starts,
it stops and removes.
"""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path

from serving import MODEL, Server, daemon

PROMPT = (
    "".join(f"Locker {n} holds {n * 37 % 90 + 10} marbles. " for n in range(100, 271))
    + "Locker 142 holds"
)


def run(model, pool):
    """Returns the three answers, and the second engine's `/metrics`."""
    answers = []

    def ask(label, server):
        answers.append(answer := server.complete(PROMPT))
        print(
            f"{label:24} first token in {answer.first_token_seconds:5.2f} s, "
            f"{answer.cached_tokens:4} of {len(answer.prompt_tokens)} tokens from the pool: "
            f"{answer.text!r}",
            flush=True,
        )

    print("Starting a daemon and two engines, which takes a minute or two", flush=True)
    with daemon(pool, "512MiB"), Server(model, pool) as first, Server(model, pool) as second:
        first.wait()
        second.wait()
        ask("first engine:", first)
        ask("second engine:", second)
        first.kill()
        with Server(model, pool) as restarted:
            ask("first engine, restarted:", restarted.wait())
            subprocess.run([sys.executable, "-m", "shmcache", "stats", "--pool", pool], check=True)
        return answers, second.get("/metrics")


def main():
    parser = argparse.ArgumentParser(description="Two vLLM engines share KV through one pool.")
    parser.add_argument("model", nargs="?", default=MODEL, help=f"default: {MODEL}")
    model = parser.parse_args().model
    if not Path(sys.executable).with_name("vllm").exists():
        sys.exit("error: vLLM is not installed beside this Python; try `make example-vllm`")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the engines are stopped
    answers, _ = run(model, f"example-{os.getpid()}")
    if any(answer.tokens != answers[0].tokens for answer in answers):
        sys.exit("error: the outputs differ")
    print("The three outputs are equal.")


if __name__ == "__main__":
    main()
