"""The window of a drafter such as DFlash, which reads only from the end of a request."""

from __future__ import annotations

from shmcache.integrations.vllm._groups.window import WindowGroup


class DraftWindowGroup(WindowGroup):
    """vLLM backs only the tail with blocks, so most chunks are never stored, nor needed."""

    def first_needed(self, hit: int, num_tokens: int) -> int:
        return self._window_start(num_tokens - 1)

    def prepare_load(self, request_id: str, num_tokens: int) -> None:
        """Free the blocks that the drafter will never read, as they stay unloaded."""
        self._manager.remove_skipped_blocks(request_id, num_tokens - 1)
