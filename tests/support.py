"""Small helpers that several test files share."""

import time

from shmcache._client.engine import EngineClient

KIB, MIB = 1 << 10, 1 << 20


def eventually(condition, seconds=10.0):
    """Wait for something that another process or a timeout brings about."""
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, f"still not so after {seconds} s"
        time.sleep(0.01)
    return result


def chain(name, length):
    """The keys of one prompt."""
    return [f"{name}/{position}".encode() for position in range(length)]


def as_engine(cache):
    """Give a client the calls that integrations have. They need no state of their own."""
    cache.__class__ = EngineClient
    return cache
