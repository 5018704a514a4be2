"""`ShmCacheConnector`, which lets vLLM engines share KV through a pool.

    connector.py   vLLM's interface, and nothing else
    _scheduler/    decides what to load and save
    _worker/       carries out the copies
    _messages.py   all that those two sides tell each other
    _groups/       how each kind of cache group is stored, and which engines are refused
    _identity/     which engines may share: the namespace, the weights and the adapters
    _keys.py       a request's keys
    _options.py    the settings
    _metrics.py    the counters in vLLM's log and `/metrics`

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
    except ValueError:  # The name is registered already.
        return
