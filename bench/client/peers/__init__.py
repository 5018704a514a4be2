"""The stores that are compared. Each imports its library only in the process that uses it."""

from bench.client.peers.lmcache_local import LMCacheLocal
from bench.client.peers.lmcache_server import LMCacheServer
from bench.client.peers.lmdb import LMDB
from bench.client.peers.mooncake import Mooncake
from bench.client.peers.valkey import Valkey

PEERS = {
    "lmdb": LMDB,
    "lmcache": LMCacheLocal,
    "lmcache-server": LMCacheServer,
    "mooncake": Mooncake,
    "valkey": Valkey,
}
