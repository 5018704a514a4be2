"""The tiers below the pool: a local disk, and Valkey or Redis across nodes.

The daemon runs one `TierService`, which does all their I/O. It reaches the pool only through
`shmcache._pool.tier`. From the bottom up:

    record, codec                            what is stored
    base, counters, jobs                     what both tiers share
    disk/, remote/                           the two tiers
    tenant_rows, clear_table                 the table of clears
    invalidation, server_sync                how a clear reaches every tier and node
    compression, hits, writer, reader        writing behind, and serving requests
    warming                                  refilling a new pool from the disk
    config, service                          the settings and the threads
"""

from shmcache._tiers.config import TierConfig
from shmcache._tiers.service import TierService

__all__ = ["TierConfig", "TierService"]
