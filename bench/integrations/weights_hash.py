"""Measure what identifying a model's weights costs an engine, at first and after a restart.

    python bench/integrations/weights_hash.py [--gib 3] [--folder /var/tmp]

The files are in the page cache, as they are just after an engine has loaded them.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

from shmcache.integrations._common.weights import identify_weights

SHARD_MIB = 512


def measure(model: Path) -> tuple[float, float, float]:
    """Return the seconds in the caller's thread, until the digest, and of processor time."""
    began, processor = time.perf_counter(), time.process_time()
    weights = identify_weights(str(model), loaded_after=time.time_ns())
    returned = time.perf_counter()
    assert weights.content(wait=3600)
    return returned - began, time.perf_counter() - began, time.process_time() - processor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gib", type=int, default=3, help="the size of the model")
    parser.add_argument("--folder", help="where to write it")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        model = Path(scratch, "model")
        model.mkdir()
        for shard in range(arguments.gib * 1024 // SHARD_MIB):
            with (model / f"model-{shard}.safetensors").open("wb") as file:
                file.writelines([os.urandom(1 << 20)] * SHARD_MIB)
        time.sleep(0.1)
        for name in ("first start", "restart"):
            caller, total, processor = measure(model)
            print(
                f"{name}: the engine waits {caller * 1000:.0f} ms, the digest is known after "
                f"{total:.2f} s, and takes {processor:.2f} s of one core "
                f"({(arguments.gib << 30) / processor / 1e9:.1f} GB/s)"
            )


if __name__ == "__main__":
    main()
