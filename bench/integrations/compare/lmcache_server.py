"""`lmcache server`, with a check for eviction that keeps pace with the benchmark.

LMCache looks once a second whether it should evict, and refuses stores while it is full. That suits
a cache that takes minutes to fill. Here one fills in seconds, so the check runs 100 times as often.
"""

import time
from types import SimpleNamespace

from lmcache.cli.main import main
from lmcache.v1.distributed.storage_controllers import eviction_controller

if __name__ == "__main__":
    faster = {"sleep": lambda seconds: time.sleep(seconds / 100)}
    eviction_controller.time = SimpleNamespace(**vars(time) | faster)
    main()
