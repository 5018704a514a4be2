"""Replacing a pool by one of another size or shape, with its contents. Begin with `move.py`."""
