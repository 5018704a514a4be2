"""What `store_tp_size` costs a worker: the same KV, saved and loaded in more and smaller pieces.

The KV is that of Llama-3.1-8B on one rank. Saves check for NaN as the vLLM connector's do.
"""

import argparse
import itertools
import sys
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).parent))
from copies import CHUNK_TOKENS, HEAD_SIZE, device_calls, header, temporary_pool, timed

from shmcache._transfer.copier import open_copier
from shmcache._transfer.finite import Floats
from shmcache._transfer.pages import PagedKV

LAYERS, HEADS, BLOCK_TOKENS = 32, 8, 64
TOKEN_BYTES = LAYERS * HEADS * 2 * HEAD_SIZE * 2


class Case:
    def __init__(self, cache, memory, token_major, shards):
        inner = (BLOCK_TOKENS, HEADS) if token_major else (HEADS, BLOCK_TOKENS)
        layers = memory.view(LAYERS, -1, *inner, 2 * HEAD_SIZE)
        pieces = (layers.transpose(2, 3) if token_major else layers).chunk(shards, dim=2)
        page = pieces[0][0, 0].nbytes
        floats = [Floats(layer * page, page, "bfloat16") for layer in range(LAYERS)]
        kvs = [PagedKV(list(it), floats[-1:] if memory.is_cuda else floats) for it in pieces]
        self.cache, self.memory, self.run_bytes = cache, memory, kvs[0].runs()[1].min()
        self.copier = open_copier(kvs)
        self.copier.prepare(cache, wait=True)
        order = np.random.default_rng(0).permutation(kvs[0].blocks)
        self.table = order.reshape(-1, CHUNK_TOKENS // BLOCK_TOKENS)
        self.keys = [[bytes([i]) + row.tobytes() for row in self.table] for i in range(shards)]

    def save(self):
        for shard, keys in enumerate(self.keys):
            after = self.copier.record_event()
            self.copier.save(self.cache, shard, keys, self.table, after=after)

    def load(self):
        for shard, keys in enumerate(self.keys):
            self.copier.load(self.cache, shard, keys, self.table, after=self.copier.record_event())

    def discard(self):
        for key in itertools.chain.from_iterable(self.keys):
            self.cache.discard(key)

    def verify(self):
        expected = self.memory.cpu().clone()
        self.save()
        self.memory.zero_()
        self.load()
        if not torch.equal(self.memory.cpu(), expected):
            sys.exit("error: the KV that came back differs from what was saved")


def measure(cache, options):
    values = torch.rand(options.tokens * TOKEN_BYTES // 2, dtype=torch.bfloat16)
    memory = values.to(options.device)
    print(f"{memory.nbytes >> 20} MiB on the device {options.device}")
    header(
        *("layout", "shards", "run, bytes", "method", "save, ms", "its CPU, ms", "load, ms"),
        *("its CPU, ms", "device calls in a load"),
    )
    for token_major, shards in itertools.product((False, True), (1, 2, HEADS)):
        case = Case(cache, memory, token_major, shards)
        case.verify()
        seconds = timed(case.save, case.discard, options.repeats)
        seconds += timed(case.load, lambda: None, options.repeats)
        layout, times = "token" if token_major else "head", (f"{1e3 * it:.0f}" for it in seconds)
        cells = [f"{layout}-major", shards, case.run_bytes, case.copier.method, *times]
        print(f"| {' | '.join(map(str, cells))} | {device_calls(case.load)} |")
        case.discard()
        case.copier.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048, help="a multiple of 256")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with temporary_pool(options.tokens * TOKEN_BYTES * 5 // 4 + (16 << 20)) as cache:
        measure(cache, options)


if __name__ == "__main__":
    main()
