"""Why two engines do not share, from the fields with which they describe their namespaces.

A field whose name starts with an underscore is a remark, and is no part of an engine's identity.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shmcache._pool.remarks import MODEL
from shmcache._pool.stats import NamespaceStats, Stats

_FEW_FIELDS = 2


@dataclass(frozen=True)
class Difference:
    """A namespace and the earlier one that it most resembles."""

    namespace: NamespaceStats
    relative: NamespaceStats
    fields: tuple[str, ...]

    @property
    def is_of_one_model(self) -> bool:
        return _are_of_one_model(self.namespace, self.relative)

    def describe(self, field: str) -> str:
        ours, theirs = (
            it.fields.get(field, "default" if MODEL in it.fields else "unset")
            for it in (self.namespace, self.relative)
        )
        return f"{field}: {ours}, not {theirs}"


def _family(namespace: NamespaceStats) -> str:
    return namespace.name.rpartition("/")[0]


def _are_of_one_model(one: NamespaceStats, other: NamespaceStats) -> bool:
    if any(one.fields.get(name, 1) == other.fields.get(name, 2) for name in (MODEL, "weights")):
        return True
    # A namespace that has no remark on its model has the model in its name instead.
    models = {it.fields.get(MODEL) or _family(it) for it in (one, other)}
    return len(models) == 1 and "" not in models


def _unlike_fields(one: NamespaceStats, other: NamespaceStats) -> tuple[str, ...]:
    names = (name for name in {**other.fields, **one.fields} if not name.startswith("_"))
    return tuple(name for name in names if one.fields.get(name) != other.fields.get(name))


def differences(namespaces: Sequence[NamespaceStats]) -> Iterator[Difference]:
    """Compare each namespace with the closest one before it, if any is alike."""
    described = [it for it in namespaces if it.fields]
    for position, namespace in enumerate(described):
        pairs = (
            Difference(namespace, other, _unlike_fields(namespace, other))
            for other in described[:position]
        )
        alike = [
            pair
            for pair in pairs
            if pair.is_of_one_model
            or _family(namespace) == _family(pair.relative)
            or len(pair.fields) <= _FEW_FIELDS
        ]
        closest = min(alike, key=lambda it: (not it.is_of_one_model, len(it.fields)), default=None)
        if closest and closest.fields:
            yield closest


def notable_namespaces(stats: Stats, most: int) -> list[NamespaceStats]:
    """Up to `most` namespaces, by name. It prefers those with clients, and then the largest."""
    attached = {client.namespace for client in stats.clients}
    ranked = sorted(stats.namespaces, key=lambda it: (it.name not in attached, -it.bytes, it.name))
    return sorted(ranked[:most], key=lambda it: it.name)
