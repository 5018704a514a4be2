"""`ShmCacheConnector`, which lets vLLM engines share KV through a pool.

    connector.py     vLLM's interface, and nothing else
    scheduler.py     decides what to load and save;  search.py finds a request's prefix
    worker.py        queues and fences the copies;  lanes.py carries them out
    messages.py      all that those two sides tell each other
    fingerprint.py   the namespace;  weights.py identifies the weights for it
    keys.py          a request's keys;  groups.py maps chunks to blocks, and refuses what it cannot
    specs.py         reads vLLM's description of a cache group
    options.py, metrics.py

vLLM imports this package in each of its processes, whether or not it uses the connector, so this
module imports nothing.
"""


def register() -> None:
    """vLLM's plugin entry point. It may run more than once in a process."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    try:
        KVConnectorFactory.register_connector(
            "ShmCacheConnector", f"{__name__}.connector", "ShmCacheConnector"
        )
    except ValueError:  # the name is registered already
        return
