"""The connector's half that runs in vLLM's scheduler, and decides what to load and save."""
