"""Runs the GPU benchmark, so that one command both tests and measures. It asserts no speed."""

import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_the_gpu_benchmark_moves_the_right_bytes(capsys):
    script = Path(__file__).parents[2] / "bench/device/copies.py"
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
    with capsys.disabled():
        print(f"\n{run.stdout}")
