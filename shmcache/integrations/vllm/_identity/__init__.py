"""Which engines may share KV: the namespace, and the identity of weights and adapters."""
