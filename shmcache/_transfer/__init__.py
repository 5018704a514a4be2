"""Moves paged KV to and from chunks, on the host and on a GPU. Knows no engine.

    pages.py          where an engine's blocks lie, and their order in a chunk
    host.py           copies for KV in host memory
    staged.py         copies for KV on a device, through one fixed staging buffer
    tensors.py        the same path for the device tensors that `put` and `get_into` are given
    registration.py   pins the pool's memory, so that the device can reach it by DMA
    device.py         the few CUDA operations that all of this needs

Every module here imports torch, so the package itself imports none of them.
"""
