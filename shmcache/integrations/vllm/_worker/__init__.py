"""The connector's half that runs in each of vLLM's workers, and copies the KV.

worker.py    takes each step's jobs, queues them and reports their ends
copies.py    carries out one job, and counts what it moved
clients.py   the worker's clients of its pool
"""
