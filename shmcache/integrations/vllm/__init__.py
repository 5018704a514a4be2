"""`ShmCacheConnector`, which lets vLLM engines share KV through a pool.

vLLM imports this package in each of its processes, whether or not it uses the connector, so this
module imports nothing. docs/internals/connector.md follows a request through the rest.
"""


def register() -> None:
    """vLLM's plugin entry point. It may run more than once in a process."""
    from shmcache.integrations.vllm import _plugin

    _plugin.install()
