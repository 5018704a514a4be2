"""vLLM's cache groups: which kinds there are, and how each is stored.

    description.py   reads vLLM's description of a group, and names the strategy for each kind
    layout.py        the chunk size and the strategies of one engine
    refusals.py      the engines that the connector cannot serve
    replicas.py      which ranks hold the same KV

Full attention is `shmcache._engine.groups.Group`. Every other kind has a file of its own:
`window.py`, `draft_window.py`, `prompt_window.py` and `state.py`.
"""
