"""Save and restore a prompt's `past_key_values` for a Hugging Face transformers model."""

from shmcache.integrations.transformers._prompt_cache import PromptCache

__all__ = ["PromptCache"]
