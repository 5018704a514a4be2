"""Replaying a request trace, to see what a pool of each size would hit."""
