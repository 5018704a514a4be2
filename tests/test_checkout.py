"""`pip install .` and then `python`, in a checkout, imports the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import shmcache


def test_a_checkout_that_is_not_built_says_what_to_do(tmp_path):
    sources = Path(shmcache.__file__).parent
    shutil.copytree(sources, tmp_path / "shmcache", ignore=shutil.ignore_patterns("*.so"))
    code = f"import sys; sys.path += {sys.path!r}; import shmcache"
    command = [sys.executable, "-S", "-c", code]  # -S keeps an editable install's hooks out
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert "Run Python from another folder" in done.stderr
