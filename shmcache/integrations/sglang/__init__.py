"""An SGLang HiCache storage backend, with which the servers on a node share one pool.

The linker, which needs no HiCache, is in the module `linker`.
"""

from shmcache.integrations.sglang._storage import ShmCacheStorage

__all__ = ["ShmCacheStorage"]
