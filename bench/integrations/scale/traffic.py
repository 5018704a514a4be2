"""Turns a trace's rows into tokens, and sends them to simulated engines at the trace's times.

One token stands for `SCALE`, in prompts, answers, blocks, chunks and memory alike. A step stands
for as many real ones.
"""

import itertools
import json
import random

from tiny_models import VOCABULARY

from bench.eviction import agent_trace

SCALE = 32
TOKENS_PER_SECOND = 40  # in one answer
STEP_MS = 1000 * SCALE / TOKENS_PER_SECOND
LONGEST_PROMPT = agent_trace.CONTEXT_TOKENS
AGENTS_PER_ENGINE = 8
#: All of a chat trace is the traffic of so many engines.
ENGINES_PER_TRACE = 8
_ID_TOKENS = agent_trace.BLOCK_TOKENS // SCALE


def chat(path, engines, requests):
    """The first requests of these engines' share of the trace's conversations."""
    numbers, rows = {}, []
    with open(path) as file:
        for row in map(json.loads, file):
            # The first block is often a common system prompt, so the second names a conversation.
            number = numbers.setdefault(tuple(row["hash_ids"][:2]), len(numbers))
            if number % ENGINES_PER_TRACE < engines:
                rows.append(row | {"seat": number % ENGINES_PER_TRACE, "finish_reason": "stop"})
    return rows[:requests]


def agents(engines, requests):
    """An answer fills its request's duration, but leaves room for a tool's result after it."""
    rows = list(agent_trace.rows(requests, conversations=engines * AGENTS_PER_ENGINE))
    next_lengths = {}
    for row in reversed(rows):
        row["output_length"] = row["duration_ms"] * TOKENS_PER_SECOND // 1000
        if (growth := next_lengths.get(row["seat"], 0) - row["input_length"]) > 0:
            row["output_length"] = min(row["output_length"], growth * 3 // 4)
        next_lengths[row["seat"]] = row["input_length"]
    return rows


class Texts:
    """Equal ids get equal tokens. A trace does not say what a new id holds, so that is inferred.

    A prompt whose known blocks are exactly an earlier prompt's full blocks is its next turn. It
    goes on with the rest of that prompt, and then with the answer if it is long enough for that.
    """

    def __init__(self):
        self._rng, self._blocks = random.Random(0), {}
        #: By the id of a prompt's last full block, the tokens after it, and the answer.
        self._ends = {}

    def send(self, row, engine):
        """Returns the lengths of the prompt and of the answer."""
        length = max(1, min(row["input_length"], LONGEST_PROMPT) // SCALE)
        ids = row["hash_ids"][: length // _ID_TOKENS]
        known = list(itertools.takewhile(bool, map(self._blocks.get, ids)))
        prompt = list(itertools.chain.from_iterable(known))
        if len(known) > 1:
            for part in self._ends.pop(ids[len(known) - 1], ()):
                if len(prompt) + len(part) >= length:
                    break
                prompt += part
        prompt += self._rng.choices(range(VOCABULARY), k=length - len(prompt))
        for place in range(len(known), len(ids)):
            self._blocks[ids[place]] = prompt[place * _ID_TOKENS : (place + 1) * _ID_TOKENS]
        new_tokens = max(1, round(row["output_length"] / SCALE))
        whole = engine.add(prompt, new_tokens, params={"finish_reason": row["finish_reason"]})
        if ids:
            self._ends[ids[-1]] = prompt[len(ids) * _ID_TOKENS :], whole[length:]
        return length, new_tokens


def serve(engines, rows, texts, *, sticky):
    """Returns the prompts' tokens, and how many were computed, again after a preemption too."""
    computed = -sum(engine.counts["computed_tokens"] for engine in engines)
    now, prompt_tokens = rows[0]["timestamp"], 0
    for place, row in enumerate(rows):
        while now < row["timestamp"]:
            now += STEP_MS
            for engine in engines:
                engine.step(release=1000)
        engine = engines[(row["seat"] if sticky else place) % len(engines)]
        length, new_tokens = texts.send(row, engine)
        prompt_tokens += length
        computed -= new_tokens - 1  # These are the answer's, which no cache can supply.
    while any(engine.scheduler.has_requests() for engine in engines):
        for engine in engines:
            engine.step(release=1000)
    computed += sum(engine.counts["computed_tokens"] for engine in engines)
    return prompt_tokens * SCALE, computed * SCALE
