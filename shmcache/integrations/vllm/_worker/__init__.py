"""The connector's half that runs in each of vLLM's workers, and copies the KV."""
