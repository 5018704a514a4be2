"""`Stats` laid out to be read at a glance, in 80 columns."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import accumulate

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from shmcache._diagnostics import sharing
from shmcache._diagnostics.health import describe_clear, symptoms
from shmcache._pool.remarks import MODEL
from shmcache._pool.stats import EvictionAge, NamespaceStats, Stats
from shmcache._util.sizes import format_size
from shmcache._util.text import counted, printable
from shmcache.cli.screen import WIDTH, console, line_width, paragraph, table

_ROWS = 20
_OUTCOMES = {
    "served": "served by the pool",
    "new": "new",
    "evicted": "evicted",
    "too_short": "shorter than a chunk",
    "skipped": "skipped by the request or its engine",
    "too_late": "too late from a tier",
    "declined": "held but not loaded",
    "elsewhere": "served by another connector",
    "incomplete": "without a checkpoint",
    "not_kept": "seen but not kept",
}
# Each state's colour, and its symbol in the bar with and without Unicode.
_STATES = {
    "evictable": ("green", "█#"),
    "pinned": ("yellow", "▓P"),
    "writing": ("magenta", "▒W"),
    "free": ("bright_black", "░."),
}


@dataclass(frozen=True)
class Earlier:
    """The same pool some seconds ago, for rates."""

    stats: Stats
    seconds: float


def view(stats: Stats, earlier: Earlier | None = None) -> RenderableType:
    warnings = [paragraph(f"! {symptom.cause}", "yellow", hang=2) for symptom in symptoms(stats)]
    attached = {client.namespace for client in stats.clients}
    used = [
        it
        for it in stats.namespaces
        if it.name in attached or it.chunks or it.hits or it.misses or it.fields or it.disk_chunks
    ]
    namespaces = sharing.notable_namespaces(replace(stats, namespaces=tuple(used)), _ROWS)
    sections: list[Sequence[RenderableType]] = [
        [_heading(stats), *_usage(stats)],
        warnings,
        [
            _activity(stats, earlier),
            *_reasons_for_misses(stats),
            *_time_saved(stats),
            *_last_clear(stats),
            *_erasure(stats),
            *_retention(stats),
        ],
        [*_namespaces(namespaces), *_cut_short(len(used)), *_differences(namespaces)],
        list(_tenants(stats)),
        list(_clients(stats, namespaces)),
        list(_slabs(stats)),
        [*_tiers(stats), *_warming(stats)],
    ]
    parts = [part for section in sections if section for part in (Text(), *section)]
    return Group(*parts[1:])


def _percent(part: int, whole: int) -> str:
    return f"{part / whole:.1%}" if whole else "-"


def _heading(stats: Stats) -> Text:
    huge = stats.huge_page_bytes / stats.size_bytes
    return Text.assemble(
        (f"pool {printable(stats.pool)}", "bold"),
        f": {format_size(stats.size_bytes)}, {counted(stats.chunks, 'chunk')}, ",
        f"{huge:.0%} huge pages, ",
        ("daemon running", "green") if stats.daemon_alive else ("no daemon", "yellow"),
    )


def _usage(stats: Stats) -> Iterator[Text]:
    sizes, width = asdict(stats.bytes), line_width()
    unicode = sys.stdout.isatty() and not console().options.ascii_only
    bar, legend = Text(), []
    totals = accumulate(sizes[state] for state in _STATES)
    for (state, (colour, symbols)), total in zip(_STATES.items(), totals, strict=True):
        symbol = symbols[0 if unicode else 1]
        bar.append(
            symbol * (round(width * total / max(stats.capacity_bytes, 1)) - len(bar)), colour
        )
        legend.append(Text.assemble((symbol, colour), f" {state} {format_size(sizes[state])}"))
    yield bar
    yield Text("  ").join(legend)


def _counts(stats: Stats) -> dict[str, tuple[int, int | None]]:
    """For each kind of event, how many there were, and how many of those were hits."""
    tokens = stats.tokens
    return {
        **(
            {"tokens": (tokens.missed_by_engines, tokens.served)}
            if tokens.missed_by_engines
            else {}
        ),
        "lookups": (stats.lookup_hits + stats.lookup_misses, stats.lookup_hits),
        "reads": (stats.read_hits + stats.read_misses, stats.read_hits),
        "stores": (stats.stores, None),
        "refused": (sum(asdict(stats.refused).values()), None),
        "evictions": (stats.evictions, None),
        "expired pins": (stats.expired_pins, None),
    }


def _activity(stats: Stats, earlier: Earlier | None) -> Table:
    reasons = asdict(stats.refused).items()
    details = {
        "refused": ", ".join(f"{count:,} {why.replace('_', ' ')}" for why, count in reasons),
        "evictions": _ages(stats.eviction_ages),
        "expired pins": f"timeout {stats.pin_timeout_seconds:g} s",
    }
    before = _counts(earlier.stats) if earlier else {}
    rows = []
    for name, (count, hits) in _counts(stats).items():
        rate, detail = [], details.get(name, "")
        if hits is not None and count:
            detail = f"{_percent(hits, count)} hit ratio"
        if earlier:
            count_before, hits_before = before.get(name, (0, 0))
            recent = count - count_before
            rate = [f"{recent / earlier.seconds:,.0f}/s"]
            if hits is not None and recent:
                detail += f", {_percent(hits - (hits_before or 0), recent)} now"
        rows.append([name, f"{count:,}", *rate, detail])
    columns = len(rows[0])
    grid = table([""] * columns, rows, text=(0, columns - 1))
    grid.columns[0].no_wrap, grid.columns[0].style = True, "bold"
    return grid


def _duration(seconds: int) -> str:
    for unit, scale in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:.0f} {unit}"
    return f"{seconds} s"


def _ages(ages: Sequence[EvictionAge]) -> str:
    totals = list(accumulate(age.chunks for age in ages))

    def under(share: float) -> str:
        position = next(i for i, total in enumerate(totals) if total >= share * totals[-1])
        return _duration(ages[position].under_seconds)

    return f"age: 50% under {under(0.5)}, 90% under {under(0.9)}" if ages else ""


def _last_clear(stats: Stats) -> Iterator[Text]:
    for clear in stats.recent_clears[-1:]:
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(clear.unix_time))
        yield paragraph(f"{counted(stats.clears, 'clear')}. At {when}, {describe_clear(clear)}.")


def _erasure(stats: Stats) -> Iterator[Text]:
    left = [f"up to {format_size(stats.unerased_bytes)} of the pool"] * bool(stats.unerased_bytes)
    for tier in stats.tiers:
        if count := tier.erase_backlog:
            what = "clear or delete" if count == 1 else "clears or deletes"
            left.append(f"{count:,} {what} in the {tier.name} tier")
    if left:
        yield paragraph(f"Left to erase: {', and '.join(left)}.")


def _reasons_for_misses(stats: Stats) -> Iterator[Text]:
    if whole := stats.tokens.missed_by_engines:
        parts = asdict(stats.tokens)
        shares = (
            f"{_percent(parts[key], whole)} {words}"
            for key, words in _OUTCOMES.items()
            if parts[key]
        )
        yield paragraph(f"Of the tokens that the engines' own caches missed: {', '.join(shares)}.")
    elif stats.evictions and stats.misses:
        recent = stats.recently_evicted_misses
        yield paragraph(
            f"{recent:,} of {stats.misses:,} misses ({_percent(recent, stats.misses)}) were of "
            "recently evicted chunks."
        )


def _time_saved(stats: Stats) -> Iterator[Text]:
    if seconds := stats.estimated_seconds_saved:
        saved = f"{seconds:.2g} s" if seconds < 10 else _duration(round(seconds))
        yield paragraph(f"Prefill time saved: an estimated {saved}, at the engines' own speeds.")


def _cut_short(count: int) -> Iterator[Text]:
    if count > _ROWS:
        yield Text(f"and {count - _ROWS:,} more, which --json lists", "dim")


def _title(namespace: NamespaceStats) -> str:
    model = namespace.fields.get(MODEL, "")
    return namespace.name if model in namespace.name else f"{namespace.name} ({model})"


def _hit_ratio(namespace: NamespaceStats) -> str:
    if namespace.tokens.missed_by_engines:
        return _percent(namespace.tokens.served, namespace.tokens.missed_by_engines)
    return _percent(namespace.hits, namespace.hits + namespace.misses)


def _namespaces(namespaces: Sequence[NamespaceStats]) -> Iterator[RenderableType]:
    if not namespaces:
        return
    quotas = any(namespace.quota_bytes for namespace in namespaces)
    disk = any(namespace.disk_bytes for namespace in namespaces)
    rows = [
        [
            f"#{number}",
            _title(namespace),
            f"{namespace.chunks:,}",
            format_size(namespace.bytes),
            *([format_size(namespace.disk_bytes)] if disk else []),
            *(
                [format_size(namespace.quota_bytes) if namespace.quota_bytes else "-"]
                if quotas
                else []
            ),
            _hit_ratio(namespace),
        ]
        for number, namespace in enumerate(namespaces, 1)
    ]
    headings = [
        "",
        "namespace",
        "chunks",
        "bytes",
        *["on disk"] * disk,
        *["quota"] * quotas,
        "hits",
    ]
    yield table(headings, rows, text=(1,))


def _differences(namespaces: Sequence[NamespaceStats]) -> Iterator[Text]:
    numbers = {namespace.name: number for number, namespace in enumerate(namespaces, 1)}
    for pair in sharing.differences(namespaces):
        ours, theirs = numbers[pair.namespace.name], numbers[pair.relative.name]
        for field in pair.fields:
            line = f"#{ours} differs from #{theirs} in {pair.describe(field)}"
            yield paragraph(line, "cyan", hang=3)


def _retention(stats: Stats) -> Iterator[Text]:
    if stats.retained_bytes:
        share = _percent(stats.retained_bytes, stats.capacity_bytes)
        yield paragraph(f"Retained: {format_size(stats.retained_bytes)}, {share} of the pool.")
    if age := stats.max_age_seconds:
        yield paragraph(f"Chunks expire after {_duration(age)}; {stats.expired_chunks:,} have.")


def _tenants(stats: Stats) -> Iterator[RenderableType]:
    rows = [
        [
            tenant.hash,
            f"{tenant.chunks:,}",
            *map(format_size, (tenant.bytes, tenant.retained_bytes)),
            _percent(tenant.hits, tenant.hits + tenant.misses),
        ]
        for tenant in stats.tenants
    ]
    if rows:
        yield table(["tenant", "chunks", "bytes", "retained", "hits"], rows, text=(0,))
    if (more := stats.tenant_count - len(rows)) > 0:
        yield Text(f"and {more:,} more, which `shmcache tenant SALT` shows", "dim")
    if stats.tenant_quota_bytes:
        yield Text(f"Each tenant may hold {format_size(stats.tenant_quota_bytes)}.")


def _clients(stats: Stats, namespaces: Sequence[NamespaceStats]) -> Iterator[RenderableType]:
    if not stats.clients:
        yield Text("No client is attached.")
        return
    numbers = {namespace.name: f"#{number}" for number, namespace in enumerate(namespaces, 1)}
    devices = any(c.device_registered_bytes or c.device_failures for c in stats.clients)
    methods = any(client.copy_method for client in stats.clients)
    rows = [
        [
            client.name,
            str(client.pid),
            numbers.get(client.namespace, client.namespace or "-"),
            f"{client.pins:,}",
            format_size(client.writing_bytes),
            *([format_size(client.device_registered_bytes)] if devices else []),
            *([client.copy_method or "-"] if methods else []),
        ]
        for client in sorted(stats.clients, key=lambda client: (-client.pins, client.id))[:_ROWS]
    ]
    headings = ["client", "pid", "namespace", "pins", "writing", *(["CUDA"] if devices else [])]
    yield table([*headings, *(["copies"] if methods else [])], rows, text=(0, 2))
    yield from _cut_short(len(stats.clients))


def _slabs(stats: Stats) -> Iterator[RenderableType]:
    rows = [
        [
            format_size(slab.chunk_bytes) if slab.chunk_bytes else "mixed",
            f"{slab.chunks:,}",
            format_size(slab.bytes),
            _percent(slab.bytes, stats.capacity_bytes),
        ]
        for slab in sorted(stats.slabs, key=lambda slab: -slab.bytes)[:_ROWS]
    ]
    if rows:
        yield table(["slab", "chunks", "bytes", "of pool"], rows, text=(0,))
        yield from _cut_short(len(stats.slabs))


def _warming(stats: Stats) -> Iterator[Text]:
    for tier in stats.tiers:
        loaded, left = tier.warmed_bytes, tier.warming_bytes
        if left:
            yield paragraph(
                f"Warming from the disk: {format_size(loaded)} of about "
                f"{format_size(loaded + left)} ({100 * loaded // (loaded + left)}%)."
            )
        elif loaded:
            yield paragraph(f"Warmed with {format_size(loaded)} from the disk.")


def _tiers(stats: Stats) -> Iterator[Table]:
    rows = [
        [
            tier.name,
            *(f"{count:,}" for count in (tier.hits, tier.misses)),
            *map(format_size, (tier.stored_bytes, tier.read_bytes, tier.written_bytes)),
            *(f"{count:,}" for count in (tier.backlog, tier.skipped, tier.errors)),
        ]
        for tier in stats.tiers
    ]
    if rows:
        headings = [
            "tier",
            "hits",
            "misses",
            "holds",
            "read",
            "written",
            "backlog",
            "skipped",
            "errors",
        ]
        turned = [[name, *(row[i] for row in rows)] for i, name in enumerate(headings)]
        # Large figures do not fit side by side, and are then set one below the other.
        fits = sum(max(map(len, column)) + 2 for column in turned) - 2 <= WIDTH
        yield table(headings, rows, text=(0,)) if fits else table(turned[0], turned[1:], text=(0,))
