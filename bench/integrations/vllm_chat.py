"""Multi-turn chat, round-robin over two `vllm serve` engines: no cache, private pools, one pool.

vLLM's own prefix cache stays on, but holds only about two chats, as on a busy GPU. The private
pools together have the memory of the shared one.
"""

import argparse
import contextlib
import itertools
import os
import random
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
from two_engines import MODEL, Server, daemon

CHATS = 5  # The number is odd, so that a chat changes engine at each turn.
TURNS = 5
USER_TOKENS, ANSWER_TOKENS = 280, 24
KV_BYTES = 128 << 20
SETUPS = {"no cache": [], "private pools": ["384MiB"] * 2, "shared pool": ["768MiB"]}


def converse(servers):
    rng = random.Random(0)
    chats, answers = [[] for _ in range(CHATS)], []
    for server, chat in zip(itertools.cycle(servers), chats * TURNS):
        chat += rng.choices(range(1000, 30000), k=USER_TOKENS)
        answers.append(server.complete(chat, ANSWER_TOKENS))
        chat += answers[-1].tokens
    return answers


def measure(model, sizes):
    pools = [f"bench-chat-{os.getpid()}-{i}" for i in range(len(sizes))]
    with contextlib.ExitStack() as stack:
        for pool, size in zip(pools, sizes, strict=True):
            stack.enter_context(daemon(pool, size))
        servers = [
            stack.enter_context(Server(model, pool, kv_bytes=KV_BYTES))
            for pool in (2 * (pools or [None]))[:2]
        ]
        return converse([server.wait() for server in servers])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help=f"default: {MODEL}")
    model = parser.parse_args().model
    print(f"{CHATS} chats of {TURNS} turns; seconds to the first token")
    print(f"{'':14} hit ratio    mean  median  last turn  same output")
    reference = None
    for name, sizes in SETUPS.items():
        answers = measure(model, sizes)
        outputs = [answer.tokens for answer in answers]
        reference = reference or outputs
        ratio = sum(a.cached_tokens for a in answers) / sum(len(a.prompt_tokens) for a in answers)
        times = [answer.first_token_seconds for answer in answers]
        print(
            f"{name:14} {ratio:9.1%} {statistics.mean(times):7.2f} {statistics.median(times):7.2f} "
            f"{statistics.mean(times[-CHATS:]):10.2f}  {'yes' if outputs == reference else 'NO'}",
            flush=True,
        )


if __name__ == "__main__":
    main()
