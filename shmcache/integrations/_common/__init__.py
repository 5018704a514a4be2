"""What every integration needs: a connection to the pool, and the identity of weights."""
