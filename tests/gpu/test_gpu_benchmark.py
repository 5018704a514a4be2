"""Runs a short form of the GPU benchmark, which checks the bytes. It asserts no speed."""

import subprocess
import sys
from pathlib import Path

from gpu_support import HAS_BATCH


def test_the_gpu_benchmark_moves_the_right_bytes_in_both_layouts():
    script = Path(__file__).parents[2] / "bench/device/copies.py"
    command = [sys.executable, script, "--tokens=512", "--repeats=1"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
    rows = [run.stdout.count(f"| {method} |") for method in ("batch", "kernel")]
    assert rows == ([2, 14] if HAS_BATCH else [0, 16])
