"""Compiles the proofs' C programs against src_c, and runs them."""

import fcntl
import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
SOURCES = ROOT / "src_c"

PROGRAMS = {
    "stepper": ["stepper.c", "scenarios.c", "survivors.c", "virtual_time.c"],
    "storm": ["storm.c", "workload.c"],
    "threads": ["threads.c", "workload.c"],
    "fuzz": ["fuzz.c", "workload.c", "virtual_time.c"],
    "copies": ["copies.c"],
    "tier_stepper": ["stepper.c", "tier_scenarios.c", "tier_workload.c", "virtual_time.c"],
    "tier_threads": ["tier_threads.c", "tier_workload.c"],
}
COMMON = ["-std=gnu11", "-D_GNU_SOURCE", "-pthread", "-Wall", "-Wextra", "-iquote", SOURCES]
DEBUG = ["gcc", "-O1", "-DSHMC_DEBUG"]
FLAVOURS = {
    # As CMakeLists.txt builds it, and as a library, so that none of it is inlined into a test.
    "release": ["gcc", "-O3", "-DNDEBUG", "-flto", "-fPIC", "-fno-semantic-interposition"],
    "plain": ["gcc", "-O1"],
    "debug": DEBUG,
    "asan": [*DEBUG, "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "tsan": [*DEBUG, "-g", "-fsanitize=thread", "-Wno-tsan"],
    "arm64": ["aarch64-linux-gnu-gcc", "-O3", "-static", "-Werror"],
}
# A single step through `rep movsb` moves one byte.
ENVIRONMENT = {
    "GLIBC_TUNABLES": "glibc.cpu.x86_rep_movsb_threshold=1000000000"
    ":glibc.cpu.x86_rep_stosb_threshold=1000000000",
    "ASAN_OPTIONS": "abort_on_error=1",
    "UBSAN_OPTIONS": "abort_on_error=1:print_stacktrace=1",
    "TSAN_OPTIONS": "halt_on_error=1",
}
CANNOT_RUN_HERE = 77


def pool_sources():
    """The C of the pool itself, without the Python extension that wraps it."""
    return sorted(set(SOURCES.rglob("*.[ch]")) - set(SOURCES.glob("python/**/*")))


def need(tool):
    if not shutil.which(tool):
        pytest.skip(f"needs {tool}")


def call(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@functools.cache
def _folder(flavour):
    digest = hashlib.sha256()
    for path in sorted([*pool_sources(), *HERE.glob("*.[ch]"), Path(__file__)]):
        digest.update(path.read_bytes())
    folder = ROOT / "build" / "proofs" / flavour / digest.hexdigest()[:12]
    for stale in set(folder.parent.glob("*")) - {folder}:
        shutil.rmtree(stale, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _library(flavour):
    folder, compiler = _folder(flavour), [*FLAVOURS[flavour], *COMMON]
    library = folder / ("pool.so" if flavour == "release" else "pool.a")
    if library.exists():
        return library
    sources = [path for path in pool_sources() if path.suffix == ".c"]
    if flavour == "release":
        call(*compiler, "-shared", "-Wl,-z,now", *sources, "-lm", "-o", library)
    else:
        call(*compiler, "-c", *sources, cwd=folder)
        call("ar", "rcs", library, *folder.glob("*.o"))
    return library


def build(name, flavour, replacement=None):
    """The program's path. `replacement` is a C file that stands in for its namesake in src_c."""
    need(FLAVOURS[flavour][0])
    program = replacement.with_name(name) if replacement else _folder(flavour) / name
    sources = [HERE / source for source in [*PROGRAMS[name], "harness.c"]]
    sources += [replacement] if replacement else []
    with open(_folder(flavour) / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not program.exists():
            linking = [_library(flavour), "-lm", "-Wl,-z,now", "-o", program]
            call(*FLAVOURS[flavour], *COMMON, *sources, *linking)
    return program


def attempt(*command, needs="nothing", seconds=900):
    done = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        timeout=seconds,
        env=os.environ | ENVIRONMENT,
    )
    if done.returncode == CANNOT_RUN_HERE:
        pytest.skip(f"needs {needs}")
    return done


def run(*command, **options):
    """The figures that the program prints when all went well."""
    done = attempt(*command, **options)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def assert_sabotage_is_caught(stepper, folder, file, right, wrong, scenario, mode):
    """Replaces `right` by `wrong` in a copy of one file of src_c, and steps `scenario` with it."""
    source = (SOURCES / file).read_text()
    assert source.count(right) == 1
    broken = folder / Path(file).name
    broken.write_text(source.replace(right, wrong))
    # This build has no assertions, which would hide whether the stepping itself notices.
    done = attempt(build(stepper, "plain", broken), scenario, mode, needs="ptrace")
    assert done.returncode == 1, done.stderr
    assert re.search(rf"broken: .*\n  {scenario}, after \d+ instructions", done.stderr), done.stderr
