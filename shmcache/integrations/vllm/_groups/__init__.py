"""How chunks map to the blocks of vLLM's cache groups."""
