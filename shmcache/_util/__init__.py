"""Helpers that know nothing of the pool: sizes, text and what the kernel reports."""
