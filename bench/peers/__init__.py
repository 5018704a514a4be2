"""The stores that are compared. Each imports its library only in the process that uses it."""

from bench.peers.lmcache_local import LMCacheLocal
from bench.peers.lmcache_server import LMCacheServer
from bench.peers.lmdb import LMDB
from bench.peers.mooncake import Mooncake
from bench.peers.valkey import Valkey

PEERS = {
    "lmdb": LMDB,
    "lmcache": LMCacheLocal,
    "lmcache-server": LMCacheServer,
    "mooncake": Mooncake,
    "valkey": Valkey,
}
