"""Sliding windows and chunked local attention, which read only the latest tokens."""

from __future__ import annotations

from typing import Any

from shmcache._engine.groups import Group


class WindowGroup(Group):
    """A hit loads only its last window. `manager` is vLLM's manager of this group's blocks."""

    chained = False
    keeps_blocks = False

    def __init__(self, manager: Any, chunk_tokens: int, retained_tokens: int) -> None:
        super().__init__(manager.block_size, chunk_tokens)
        self._manager = manager
        if retained_tokens:
            # A hit ends with a chunk, so a shorter window never needs the chunk's first blocks.
            self.stored_blocks = min(self.chunk_blocks, retained_tokens // self.block_tokens + 1)

    def first_needed(self, hit: int, num_tokens: int) -> int:
        # A hit that covers a whole prompt gives its last token back, which widens the window.
        return self._window_start(hit * self.chunk_tokens - 1)

    def _window_start(self, computed_tokens: int) -> int:
        return int(self._manager.get_num_skipped_tokens(computed_tokens)) // self.chunk_tokens
