"""Copies between the pool and a GPU."""
