"""Attention to the whole prompt and to a window of the output, which vLLM calls R-SWA."""

from __future__ import annotations

from shmcache._engine.groups import Group


class PromptWindowGroup(Group):
    def shareable_tokens(self, num_tokens: int, prompt_tokens: int) -> int:
        """The KV of an output token depends on where the prompt ended, which no key covers."""
        return prompt_tokens
