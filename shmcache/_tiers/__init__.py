"""The tiers below the pool: a local disk, and Valkey or Redis across nodes.

The daemon runs one `TierService`, which does all their I/O. From the bottom up:

    record, codec                  what is stored
    disk, disk_*                   the disk tier
    remote, url                    the remote tier
    link, connections, stream      its use of the Valkey client
    marks, clears                  how a clear reaches every tier and node
    port, chunks, counters            the daemon's side of the pool
    writer, reader, service        the threads
"""

from shmcache._tiers.config import TierConfig
from shmcache._tiers.service import TierService

__all__ = ["TierConfig", "TierService"]
