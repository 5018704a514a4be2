"""vLLM's GPU worker runs only on the stand-in for CUDA: `make test-gpu-stand-in`."""

from engines import ON_GPU

collect_ignore_glob = [] if ON_GPU else ["test_*.py"]
