"""The connector's half that runs in each of vLLM's workers, and copies the KV.

`worker.py` queues each step's jobs and reports their ends, `copies.py` carries out one job, and
`clients.py` has the worker's clients of its pool.
"""
