"""Reads what engines have recorded on their namespaces."""

from __future__ import annotations

from shmcache._pool.location import Location, PoolArgument
from shmcache._pool.mapping import Pool


def read_descriptions(pool: PoolArgument) -> list[dict[str, str]]:
    """Return every namespace's fields, without joining one. Raises as `attach` does."""
    return [namespace.fields for namespace in Pool.open(Location.of(pool)).stats().namespaces]
