"""Write a seeded trace of coding agents' traffic, for `shmcache replay`.

usage: agent_trace.py [REQUESTS [SEED]] > agents.jsonl

Each distribution is fitted to three percentiles of recorded conversations: the 10th, the 50th and
the 90th. Nothing else of the recordings is used, and the quantities are drawn independently.
"""

import heapq
import itertools
import json
import random
import sys

BLOCK_TOKENS = 512
CONVERSATIONS = 128  # that run at a time

GROWTH_TOKENS = 180, 610, 3600
DURATION_SECONDS = 2.5, 5.6, 16
# From the start of a request to the start of the next.
AFTER_TOOL_CALL_SECONDS = 10, 20, 98
AFTER_STOP_SECONDS = 46, 290, 3100
TOOL_CALL_SHARE = 0.91
NEVER_RETURN = {"tool_calls": 0.006, "stop": 0.17}

# These three are chosen so that prompts have about the recorded 43,000, 104,000 and 241,000 tokens.
SYSTEM_PROMPT_TOKENS = 12_000
FIRST_PROMPT_TOKENS = 24_000, 54_000, 160_000
CONTEXT_TOKENS = 400_000  # a longer conversation is replaced by a summary


def draw(rng, percentiles):
    """A log-normal variate, with a spread of its own on each side of the median."""
    low, median, high = percentiles
    deviate = max(-3, min(rng.gauss(0, 1), 3)) / 1.2816  # 1 is the 90th percentile
    return median * (high / median if deviate > 0 else median / low) ** deviate


def conversation(rng, unused_ids, system_prompt):
    """Yields each request's row, and the seconds from its start until the next request."""
    ids, tokens = [], 0
    while True:
        if not ids or tokens > CONTEXT_TOKENS:
            ids, tokens = list(system_prompt), SYSTEM_PROMPT_TOKENS
            tokens = max(tokens, int(draw(rng, FIRST_PROMPT_TOKENS)))
        ids += itertools.islice(unused_ids, tokens // BLOCK_TOKENS - len(ids))
        reason = "tool_calls" if rng.random() < TOOL_CALL_SHARE else "stop"
        duration = draw(rng, DURATION_SECONDS)
        gap = draw(rng, AFTER_TOOL_CALL_SECONDS if reason == "tool_calls" else AFTER_STOP_SECONDS)
        row = {
            "duration_ms": round(1000 * duration),
            "finish_reason": reason,
            "input_length": tokens,
            "hash_ids": list(ids),
        }
        if rng.random() < NEVER_RETURN[reason]:
            yield row, duration
            return
        yield row, max(gap, duration)
        tokens += int(draw(rng, GROWTH_TOKENS))


def rows(requests, seed=0, conversations=CONVERSATIONS):
    """The requests in order of arrival. When a conversation ends, a new one takes its seat."""
    rng, unused_ids = random.Random(seed), itertools.count()
    blocks = SYSTEM_PROMPT_TOKENS // BLOCK_TOKENS
    system_prompts = [list(itertools.islice(unused_ids, blocks)) for _ in range(4)]

    def one_after_another():
        while True:
            yield from conversation(rng, unused_ids, rng.choice(system_prompts))

    due = sorted((rng.uniform(0, 60), seat, one_after_another()) for seat in range(conversations))
    for _ in range(requests):
        now, seat, turns = due[0]
        row, gap = next(turns)
        heapq.heapreplace(due, (now + gap, seat, turns))
        yield {"timestamp": round(1000 * now), "seat": seat, **row}


if __name__ == "__main__":
    for request in rows(*map(int, sys.argv[1:] or [20_000])):
        print(json.dumps(request))
