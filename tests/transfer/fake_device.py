"""A strict stand-in for a GPU, on CPU tensors.

Nothing queued happens until something waits for it, so code that commits, releases or reuses
memory early sees stale bytes. Like the driver, it rejects a copy across two registrations.
"""

import threading
from collections import deque

import torch


class FakeDevice:
    def __init__(self, *, failing_steps=()):
        self.allocated = []
        self.registered = {}
        self.copies = []  # (bytes, whether the host's side was pinned)
        self.may_register = threading.Event()
        self.may_register.set()
        self.before_finish = lambda: None
        self._failing_steps = set(failing_steps)
        self._steps = 0
        self._compute, self._computed = [], 0
        self._side = deque()

    def compute(self, kernel, *args):
        """Queue work on the engine's own stream."""
        self._compute.append(lambda: kernel(*args))

    @property
    def idle(self):
        return not self._side

    def allocate(self, nbytes):
        self.allocated.append(nbytes)
        return torch.full([nbytes], 0xEE, dtype=torch.uint8)

    def register(self, address, nbytes):
        assert self.may_register.wait(60)
        self._steps += 1
        if self._steps - 1 in self._failing_steps:
            return False
        assert not self._overlaps(address, nbytes), "the memory is registered already"
        self.registered[address] = nbytes
        return True

    def unregister(self, address):
        with open("/proc/self/maps") as maps:
            ranges = [[int(edge, 16) for edge in line.split()[0].split("-")] for line in maps]
        assert any(start <= address < end for start, end in ranges), "it was unmapped first"
        del self.registered[address]

    def record_event(self):
        return len(self._compute)

    def wait_event(self, mark):
        self._side.append(lambda: self._compute_up_to(mark))

    def copy(self, target, source):
        assert target.is_contiguous() and source.is_contiguous(), "DMA moves one run of bytes"
        assert (target.shape, target.dtype) == (source.shape, source.dtype)
        pinned = False
        for tensor in (target, source):
            start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
            for address, nbytes in self._overlaps(start, tensor.nbytes):
                if not address <= start <= end <= address + nbytes:
                    raise RuntimeError("invalid argument: the copy leaves its registration")
                pinned = True
        self.copies.append((target.nbytes, pinned))
        self.run(target.copy_, source)

    def run(self, kernel, *args, **kwargs):
        self._side.append(lambda: kernel(*args, **kwargs))

    def finish(self):
        self.before_finish()
        while self._side:
            self._side.popleft()()

    def _compute_up_to(self, mark):
        while self._computed < mark:
            self._compute[self._computed]()
            self._computed += 1

    def _overlaps(self, start, nbytes):
        spans = list(self.registered.items())
        return [(a, n) for a, n in spans if a < start + nbytes and start < a + n]
