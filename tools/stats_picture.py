"""Draws the picture of real `shmcache stats` output in the docs, under made-up chat traffic."""

import contextlib
import os
import pty
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rich.console import Console
from rich.text import Text

from shmcache._client.engine import EngineClient

COMMAND = [sys.executable, "-m", "shmcache"]
POOL = "picture"
CHUNK_TOKENS = 256
PICTURE = Path(__file__).parent.parent / "docs/reference/stats.svg"
# Name, namespace, KV dtype, bytes in a chunk, and requests in each round.
ENGINES = [
    ("engine-a", "chat-model/6f1c09be", "bfloat16", 2 << 20, 2),
    ("engine-b", "chat-model/6f1c09be", "bfloat16", 2 << 20, 2),
    ("engine-c", "chat-model/d27a4410", "fp8", 1 << 20, 1),
]


def serve(cache, chunk, chats, chance):
    """The next turn of a recent chat, or the first of a new one."""
    if not chats or chance.random() < 0.2:
        chats.append([])
    keys = chance.choice(chats[-8:])
    keys += [chance.randbytes(16) for _ in range(chance.randint(1, 4))]
    found = cache.lookup(keys)
    tail, evicted = chance.randrange(CHUNK_TOKENS), cache.find_evicted(keys[found:])
    cache.report_request(
        missed=len(keys) * CHUNK_TOKENS + tail,
        served=found * CHUNK_TOKENS,
        evicted=evicted * CHUNK_TOKENS,
        token_seconds=1e-4,
    )
    for key in keys[:found]:
        cache.get_into(key, chunk)
    cache.put_prefix(keys, [chunk] * (len(keys) - found), start=found)
    return keys


def stats_in_a_terminal():
    ours, theirs = pty.openpty()
    terminal = {**os.environ, "COLUMNS": "80", "TERM": "xterm-256color"}
    terminal.pop("NO_COLOR", None)
    output = b""
    with subprocess.Popen([*COMMAND, "stats", "--pool", POOL], stdout=theirs, env=terminal):
        os.close(theirs)
        with contextlib.suppress(OSError):  # how a terminal says that its program has ended
            while data := os.read(ours, 65536):
                output += data
    return output.decode().replace("\r\n", "\n")


def stats_under_traffic(held):
    chance, chats, engines = random.Random(1), {}, []
    for name, namespace, dtype, nbytes, requests in ENGINES:
        cache = held.enter_context(EngineClient.open(POOL, namespace, name))
        cache.describe({"weights": "chat-model", "kv_dtype": dtype})
        engines += [
            (cache, bytearray(chance.randbytes(nbytes)), chats.setdefault(namespace, []))
        ] * requests
    for _ in range(150):
        latest = [serve(*engine, chance) for engine in engines]
        time.sleep(0.1)
    cache = engines[0][0]
    for key in max(engines[0][2][-8:], key=len):
        held.enter_context(cache.pin(key))
    for number in range(len(latest[0])):
        held.enter_context(engines[2][0].reserve(f"next/{number}", 2 << 20))
    return stats_in_a_terminal()


def main():
    with tempfile.TemporaryDirectory() as disk:
        flags = ["--pool", POOL, "--size", "1GiB", "--rm", "--disk", disk, "--disk-size", "1GiB"]
        with subprocess.Popen([*COMMAND, "daemon", *flags], stdout=subprocess.PIPE) as daemon:
            try:
                if b"ready" not in daemon.stdout.readline():
                    sys.exit("the daemon did not start")
                with contextlib.ExitStack() as held:
                    output = stats_under_traffic(held)
            finally:
                daemon.terminate()
    console = Console(record=True, width=80)
    console.print(Text.from_ansi(output.rstrip()))
    picture = console.export_svg(title="shmcache stats", unique_id="stats")
    picture = picture.replace("<svg ", '<svg xml:space="preserve" ', 1)
    # The picture fetches no font from elsewhere.
    PICTURE.write_text(re.sub(r"@font-face \{.*?\}\s*", "", picture, flags=re.DOTALL))


if __name__ == "__main__":
    main()
