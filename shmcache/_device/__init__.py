"""Copies between host memory and a GPU, described by addresses. It knows no engine and no `Cache`.

    driver.py         the calls that we make on NVIDIA's driver
    gpu.py            one GPU, and the state in which a thread may call it
    stream.py         a stream of our own, its staging buffer, and copies by DMA
    kernel.py         gathers pages into the staging buffer, with copy_pages.ptx
    host_range.py     a range of host memory that is registered for DMA in steps
    registration.py   registers a pool's mapping, and undoes that when its clients have closed
    budget.py         how much of a GPU's memory registration may take
    settings.py       the environment variables
    self_check.py     host memory and known bytes, for proving a way of copying
    tensors.py        copies the GPU tensors that `put` and `get_into` are given

Most modules import torch, which is optional, so the package itself imports none of them.
"""
