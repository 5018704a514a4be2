"""Why two engines do not share, from the fields with which they describe their namespaces.

A field whose name starts with an underscore is a remark, and is no part of an engine's identity.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shmcache._pool.remarks import FIXED_SIZE, MODEL, RESTORED
from shmcache._pool.stats import NamespaceStats, Stats

_FEW_FIELDS = 2
#: The fields of vLLM's namespaces that follow from the number of ranks that divide the KV.
_SIZE_FIELDS = {"parallel", "store_tp_size", "pages", "kv_heads", "kv_scales"}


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
    described = [it for it in namespaces if it.fields and RESTORED not in it.fields]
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


def advice(pair: Difference, namespaces: Sequence[NamespaceStats]) -> str:
    """What would make the engines of two namespaces of one model share."""
    if not _differ_only_in_size(pair.namespace, pair.relative):
        return "If their engines are meant to share, make them agree in that."
    if obstacle := pair.namespace.fields.get(FIXED_SIZE) or pair.relative.fields.get(FIXED_SIZE):
        return f"Give their engines one tensor-parallel size: store_tp_size refuses {obstacle}."
    alike = [it for it in namespaces if _differ_only_in_size(pair.namespace, it)]
    size = math.lcm(*(_stored_shape(it)[0] for it in (pair.namespace, *alike)))
    return (
        f'Their engines differ only in tensor-parallel size. To share, set "store_tp_size": {size} '
        "in the kv_connector_extra_config of each."
    )


def _stored_shape(namespace: NamespaceStats) -> tuple[int, int]:
    """The tensor-parallel and pipeline sizes by which vLLM stores its KV, or zeros if unknown."""
    fields = namespace.fields
    sizes = f"{fields.get('store_tp_size', '')} {fields.get('parallel', '')}"
    found = re.fullmatch(r"(\d{1,4}) tp=any pp=(\d{1,4})| tp=(\d{1,4}) pp=(\d{1,4})", sizes)
    tensor, pipeline = filter(None, found.groups()) if found else (0, 0)
    return int(tensor), int(pipeline)


def _differ_only_in_size(one: NamespaceStats, other: NamespaceStats) -> bool:
    (size, stages), (other_size, other_stages) = _stored_shape(one), _stored_shape(other)
    unlike = set(_unlike_fields(one, other))
    # These weights are known only as each rank holds them, so no setting makes two sizes share.
    by_rank = one.fields.get("weights") == "updated" or "dummy" in one.fields.get("loader", "")
    resized = not unlike.isdisjoint(("parallel", "store_tp_size")) and unlike <= _SIZE_FIELDS
    return bool(size and other_size) and stages == other_stages and resized and not by_rank


def notable_namespaces(stats: Stats, most: int) -> list[NamespaceStats]:
    """Up to `most` namespaces, by name. It prefers those with clients, and then the largest."""
    attached = {client.namespace for client in stats.clients}
    ranked = sorted(
        stats.namespaces,
        key=lambda it: (it.name not in attached, -it.bytes, -it.disk_bytes, it.name),
    )
    return sorted(ranked[:most], key=lambda it: it.name)
