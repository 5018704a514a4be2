"""The pool's side of the disk and remote tiers: what clients ask, and what the daemon serves."""
