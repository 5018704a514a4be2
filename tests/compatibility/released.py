"""The released shmcache, built from this repository's history, for tests to run beside today's.

    from compatibility import released

    value = released.call(read_key, pool_name, "key")  # runs in a process of the release
    with Daemon(pool_name, prefix=released.prefix()):  # the release's daemon
        ...

The release runs on the interpreter of the test, with that interpreter's packages, so this works
in an engine's environment too. It is built once, with nothing but git, a C compiler and cffi.
Every function here skips the test where the history is missing, as in a shallow clone.
"""

import fcntl
import functools
import inspect
import io
import os
import pickle
import platform
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import textwrap
from pathlib import Path

import pytest

COMMIT = "ee226ea"
PATIENCE = 300

_CHECKOUT = Path(__file__).parents[2]
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "shmcache")
# An editable install of the checkout hooks imports, and would win over any PYTHONPATH.
_FINDER = """
import importlib.machinery, os, sys

class ReleaseFinder:
    def find_spec(name, path=None, target=None):
        if name.partition(".")[0] == "shmcache":
            path = path or [os.path.dirname(__file__)]
            return importlib.machinery.PathFinder.find_spec(name, path)

sys.meta_path.insert(0, ReleaseFinder)
"""
_CALLER = """
import pickle, sys
import shmcache
assert shmcache.__file__.startswith({folder!r}), shmcache.__file__
{source}
with open(sys.argv[1], "rb") as file:
    arguments, options = pickle.load(file)
result = {name}(*arguments, **options)
with open(sys.argv[1], "wb") as file:
    pickle.dump(result, file)
"""


@functools.cache
def folder():
    """Return a folder that holds the release's package, for the front of PYTHONPATH."""
    installed = _CACHE / f"released-{COMMIT}-{platform.machine()}"
    if not installed.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with open(f"{installed}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not installed.exists():
                _install(installed)
    return installed


def environment(extra=None):
    """Return this process's environment, changed so that `import shmcache` finds the release."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("SHMCACHE_")}
    kept |= extra or {}
    path = os.pathsep.join(filter(None, [str(folder()), kept.get("PYTHONPATH")]))
    return kept | {"PYTHONPATH": path}


def prefix():
    """Return a command prefix that makes `python -m shmcache` the release's command line."""
    return ["env", f"PYTHONPATH={environment()['PYTHONPATH']}"]


def is_prefix(command):
    """Tell whether `prefix` returned this command. The release is not built for an empty one."""
    return bool(command) and list(command) == prefix()


def start(code, *arguments, env=None, **options):
    """Start `python -c code arguments` on the release. The options are those of `Popen`."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, env=environment(env), text=True, **options)


def run(code, *arguments, env=None):
    """Run `python -c code arguments` on the release, and return what it printed."""
    with start(code, *arguments, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        try:
            output, errors = child.communicate(timeout=PATIENCE)
        finally:
            child.kill()
    assert child.returncode == 0, output + errors
    return output


def call(function, *arguments, **options):
    """Call a function in a process of the release, and return its result.

    Only the function's source travels, so it must import whatever it uses, except `shmcache`.
    The arguments and the result are pickled.
    """
    source = textwrap.dedent(inspect.getsource(function))
    code = _CALLER.format(folder=str(folder()), source=source, name=function.__name__)
    with tempfile.NamedTemporaryFile() as exchange:
        Path(exchange.name).write_bytes(pickle.dumps((arguments, options)))
        run(code, exchange.name)
        return pickle.loads(Path(exchange.name).read_bytes())


def _install(destination):
    with tempfile.TemporaryDirectory(dir=_CACHE) as scratch:
        work, site = Path(scratch), Path(scratch, "site")
        with tarfile.open(fileobj=io.BytesIO(_archive())) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)
            archive.extractall(work)
        subprocess.run([sys.executable, "src_c/bind.py", "binding.c"], cwd=work, check=True)
        command = [os.environ.get("CC", "cc"), "-O2", "-shared", "-fPIC", "-fvisibility=hidden"]
        command += ["-D_GNU_SOURCE", "-DPy_LIMITED_API=0x030A0000", "-iquotesrc_c", "-pthread"]
        command += ["-I", sysconfig.get_path("include"), "binding.c", *work.glob("src_c/**/*.c")]
        subprocess.run([*command, "-lm", "-o", "shmcache/_native.abi3.so"], cwd=work, check=True)
        site.mkdir()
        (work / "shmcache").rename(site / "shmcache")
        (site / "sitecustomize.py").write_text(_FINDER)
        site.rename(destination)


def _archive():
    command = ["git", "-C", _CHECKOUT, "archive", COMMIT, "shmcache", "src_c"]
    done = subprocess.run(command, capture_output=True) if shutil.which("git") else None
    if done is None or done.returncode:
        pytest.skip(f"the released commit {COMMIT} is not in this checkout's git history")
    return done.stdout
