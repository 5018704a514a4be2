"""The daemon: an ordinary client that creates the pool, cleans up in it and reports on it."""
