"""Prompts sent through a pool as an engine sends them."""

import functools
import itertools

from support import chain

from shmcache import PutRefused, PutResult

_names = itertools.count()


@functools.lru_cache(maxsize=4)
def zeros(nbytes):
    return bytes(nbytes)


def new_prompt(length):
    return chain(next(_names), length)


def serve(cache, keys, nbytes=0, batch=64):
    """Look a prompt up and store the rest. Returns how many chunks hit."""
    found = cache.lookup(keys)
    for start in range(found, len(keys), batch):
        cache.put_prefix(keys, [zeros(nbytes)] * min(batch, len(keys) - start), start=start)
    return found


def claim(cache, keys, nbytes):
    """As `serve`, but leaves the bytes unwritten, which is quick. No store may be refused."""
    found = cache.lookup(keys)
    for position in range(found, len(keys)):
        parent = keys[position - 1] if position else None
        try:
            assert cache.reserve(keys[position], nbytes, parent=parent).commit()
        except PutRefused as refusal:
            assert refusal.result is PutResult.EXISTS
    return found


def stranded(cache, prompts):
    """The keys that are present although their parent is not."""
    pairs = (pair for keys in prompts for pair in itertools.pairwise(keys))
    return {key for parent, key in pairs if key in cache and parent not in cache}
