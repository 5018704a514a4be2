"""LMCache's connector for vLLM, unchanged, in a process where vLLM's CPU worker can start.

That worker calls `vars` on every module's attributes, and one of llvmlite's, which LMCache imports,
answers with a function. Giving it an empty dictionary lets the worker pass over it.
"""

from llvmlite.binding import ffi
from lmcache.integration.vllm.lmcache_mp_connector import LMCacheMPConnector

__all__ = ["LMCacheMPConnector"]

ffi.lib._fntab["__dict__"] = {}
