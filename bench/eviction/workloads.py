"""Seeded synthetic workloads for the eviction policy. Each yields prompts as lists of block ids."""

import itertools
import random


def _fresh(ids, count):
    return list(itertools.islice(ids, count))


def agents(rng, requests):
    """Long conversations that grow a little each turn, behind a few system prompts."""
    ids = itertools.count()
    systems = [_fresh(ids, 8) for _ in range(3)]
    sessions = [[] for _ in range(60)]
    for _ in range(requests):
        session = rng.choice(sessions)
        if not session or rng.random() < 0.03:
            session[:] = rng.choice(systems) + _fresh(ids, rng.randint(2, 20))
        session += _fresh(ids, rng.randint(1, 5))
        yield list(session)


def loop(rng, requests):
    """The same documents in the same order, each time with a new question."""
    ids = itertools.count()
    documents = [_fresh(ids, rng.randint(10, 60)) for _ in range(requests // 30)]
    for document in itertools.islice(itertools.cycle(documents), requests):
        yield document + _fresh(ids, 1)


def zipf(rng, requests):
    """Documents of very unequal popularity."""
    ids = itertools.count()
    documents = [_fresh(ids, rng.randint(1, 30)) for _ in range(requests // 2)]
    weights = [1 / rank**0.9 for rank in range(1, len(documents) + 1)]
    for document in rng.choices(documents, weights, k=requests):
        yield document + _fresh(ids, rng.randint(0, 2))


def recency(rng, requests):
    """The more recently a prompt was used the likelier it is to return, so LRU is ideal."""
    ids = itertools.count()
    stack = []
    for _ in range(requests):
        depth = int(rng.expovariate(1 / 150))
        repeat = rng.random() < 0.6 and depth < len(stack)
        stack.append(stack.pop(-1 - depth) if repeat else _fresh(ids, rng.randint(1, 30)))
        yield stack[-1]


def single_keys(rng, requests):
    """As `recency`, with prompts of one block."""
    ids = itertools.count()
    stack = []
    for _ in range(requests * 8):
        depth = int(rng.expovariate(1 / 1000))
        repeat = rng.random() < 0.6 and depth < len(stack)
        stack.append(stack.pop(-1 - depth) if repeat else _fresh(ids, 1))
        yield stack[-1]


def moving_set(rng, requests):
    """A working set that is replaced whole, again and again."""
    ids = itertools.count()
    for _ in range(10):
        documents = [_fresh(ids, rng.randint(5, 30)) for _ in range(requests // 60)]
        yield from rng.choices(documents, k=requests // 10)


def two_turns(rng, requests):
    """Each conversation returns exactly once, after a steady delay."""
    ids = itertools.count()
    waiting = []
    for _ in range(requests // 2):
        waiting.append(_fresh(ids, rng.randint(4, 24)))
        yield waiting[-1]
        if len(waiting) > 100:
            yield waiting.pop(rng.randrange(10)) + _fresh(ids, 2)


def phases(rng, requests):
    """One kind of traffic after another, so that what was learned stops being true."""
    for phase, workload in enumerate([zipf, recency, loop, agents, two_turns, recency]):
        for prompt in workload(rng, requests // 4):
            yield [(phase, block) for block in prompt]


WORKLOADS = [agents, loop, zipf, recency, single_keys, moving_set, two_turns, phases]


def generate(workload, requests, seed=0):
    return workload(random.Random(seed), requests)
