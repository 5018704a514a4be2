"""Thin translators between engines and the pool. None is imported unless it is used."""
