"""An LMCache storage plugin, with which the workers on a node share one pool.

This is for LMCache's in-process mode. The adapter for `lmcache server` is in the module `server`.
"""

from shmcache.integrations.lmcache._backend import ShmCacheBackend

__all__ = ["ShmCacheBackend"]
