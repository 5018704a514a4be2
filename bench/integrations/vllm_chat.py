"""The time to the first token in multi-turn chat, with and without a pool.

Two `vllm serve` engines take the requests in turn, one request at a time. vLLM's own prefix cache
is on in both runs, but holds only about two chats, as on a busy GPU. The exit status is 1 if the
pool changes any output.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import os
import random
import signal
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
from serving import MODEL, Answer, Server, daemon

CHATS = 3  # The number is odd, so that a chat changes engine at each turn.
TURNS = 5
USER_TOKENS, ANSWER_TOKENS = 350, 8
KV_BYTES = 128 << 20
POOL_SIZE = "512MiB"


def converse(servers: list[Server]) -> list[Answer]:
    rng = random.Random(0)
    chats, answers = [[] for _ in range(CHATS)], []
    for server, chat in zip(itertools.cycle(servers), chats * TURNS):
        chat += rng.choices(range(1000, 30000), k=USER_TOKENS)
        answers.append(server.complete(chat, ANSWER_TOKENS))
        chat += answers[-1].tokens
    return answers


def measure(model: str, pool: str | None) -> list[Answer]:
    with contextlib.ExitStack() as stack:
        if pool:
            stack.enter_context(daemon(pool, POOL_SIZE))
        servers = [stack.enter_context(Server(model, pool, kv_bytes=KV_BYTES)) for _ in range(2)]
        return converse([server.wait() for server in servers])


def summarize(answers: list[Answer]) -> str:
    reused = sum(a.cached_tokens for a in answers) / sum(len(a.prompt_tokens) for a in answers)
    return f"{reused:.0%} | {statistics.mean(a.first_token_seconds for a in answers):.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help=f"default: {MODEL}")
    model = parser.parse_args().model
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the engines are stopped
    print(f"Means of {CHATS} chats. On a CPU this takes a few minutes.\n", flush=True)
    alone, pooled = measure(model, None), measure(model, f"bench-chat-{os.getpid()}")
    print("| turn | prompt tokens | no pool: reused | first token | pool: reused | first token |")
    print("|---|---|---|---|---|---|")
    rows = {turn + 1: slice(turn * CHATS, (turn + 1) * CHATS) for turn in range(TURNS)}
    for name, part in (rows | {"all": slice(None)}).items():
        length = statistics.mean(len(answer.prompt_tokens) for answer in alone[part])
        print(f"| {name} | {length:,.0f} | {summarize(alone[part])} | {summarize(pooled[part])} |")
    if [answer.tokens for answer in alone] != [answer.tokens for answer in pooled]:
        sys.exit("error: the outputs differ")
    print("\nThe outputs are equal.")


if __name__ == "__main__":
    main()
