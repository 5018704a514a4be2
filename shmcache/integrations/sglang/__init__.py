"""An SGLang HiCache storage backend, with which the servers on a node share one pool."""

from shmcache.integrations.sglang._storage import ShmCacheStorage

__all__ = ["ShmCacheStorage"]
