"""Moves paged KV to and from chunks, on the host and on a GPU. It knows no engine.

    pages.py        where an engine's blocks lie, and their order in a chunk
    copier.py       what an integration calls: `open_copier`, and its `load` and `save`
    job.py          what a load or a save is given and gives back
    host.py         loads and saves of KV in host memory
    device.py       loads and saves of KV on a GPU, as a pipeline of batches
    methods.py      the three ways to move a batch of blocks across the bus
    selection.py    proves a method on the engine's own KV, and falls back to a simpler one
    finite.py       finds KV that has a NaN or an infinity, which is never saved
    queue.py        a thread that runs copies in order

Most modules here import torch, so the package itself imports none of them.
"""

#: Stands for a block whose bytes a load must throw away, because the engine has them already.
SKIP = -1
