"""Why the pool did not serve the rest of a prompt. Positions count pages unless they say tokens."""

from __future__ import annotations

import array
import hashlib

from shmcache._client.engine import EngineClient, tenant_of
from shmcache.integrations._common.outcomes import Outcomes, mark_spacing
from shmcache.integrations.sglang._internals import Admitted


def explain(client: EngineClient, prefix: str, request: Admitted, outcomes: Outcomes) -> None:
    """Give the reasons, count the lookup, and leave sightings. Keys begin with `prefix`."""
    size, hashes = request.page_size, request.page_hashes()
    # The server computes at least the last token, and so all of that token's page.
    first, end = outcomes.position // size, (len(request.tokens) - 1) // size
    keys = [f"{prefix}{one}".encode() for one in hashes[first:end]]
    # Each call hashes its keys again, so one page is tried first, which settles a new prompt.
    for tried in (keys[:1], keys):
        present = client.find(tried)
        evicted = client.find_evicted(tried[present:])
        if not (known := max(present + evicted, client.find_last_seen(tried))):
            break
    for count, reason in (
        (present, "declined"),
        (present + evicted, "evicted"),
        (known, "not_kept"),
    ):
        outcomes.until((first + count) * size, reason)
    hits, misses = request.served // size, len(keys) - present
    client.report_lookup(hits=hits, misses=misses, evicted=evicted)
    client.report_tenant_lookup(tenant_of(request.tenant_salt), hits=hits, misses=misses)

    def marks(page: int) -> dict[int, bytes]:
        """Keys for some leading parts of a page, by the token at which each ends."""
        begin, spacing = page * size, mark_spacing(size)
        data = array.array("q", request.tokens[begin : begin + size])
        parent = f"{prefix}{hashes[page - 1] if page else request.salt}".encode()
        return {
            begin + length: hashlib.sha256(parent + data[:length].tobytes()).digest()
            for length in (*range(spacing, len(data), spacing), len(data))
        }

    branch = marks(first + known)
    if count := client.find_last_seen(list(branch.values())):
        outcomes.until(list(branch)[count - 1], "too_short")
    client.note_seen([*keys, *branch.values(), *marks(end).values()])
