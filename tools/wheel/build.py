"""Builds a manylinux wheel in dist/. usage: build.py ARCHITECTURE

A library needs the glibc that it was linked against, or a later one. So the compiler is `zig cc`:
it is Clang, and comes with the headers and symbol versions of every glibc on every architecture.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
ARCHITECTURES = ("x86_64", "aarch64")
GLIBC = "2.17"
ZIG_FLAGS = [
    "-flto",  # CMake turns this on only where it finds LLVM's archiver
    "--rtlib=none",  # Zig's runtime library would put a slower memcpy in the place of glibc's
    "-fno-sanitize=undefined",  # otherwise CMake's trial builds spend a minute on its library
]


def run(module: str, *arguments: str, **variables: str) -> None:
    done = subprocess.run([sys.executable, "-m", module, *arguments], env=os.environ | variables)
    if done.returncode:
        sys.exit(done.returncode)  # the command has said why


def copy_python_headers(folder: Path) -> None:
    """The extension uses Python's limited API, so these headers serve both architectures."""
    headers = Path(sysconfig.get_path("include"))
    if not (headers / "Python.h").exists():
        sys.exit(f"error: {headers} has no Python.h.\n  Install python3-dev or python3-devel.")
    shutil.copytree(headers, folder)
    # Debian's pyconfig.h only includes this one, from a folder that Zig does not search.
    multiarch = sysconfig.get_config_var("MULTIARCH") or ""
    real = headers.parent / multiarch / headers.name / "pyconfig.h"
    if real.exists():
        shutil.copy(real, folder)


def build(architecture: str, folder: Path) -> Path:
    """Makes the sdist, and then the wheel from the sdist alone."""
    copy_python_headers(folder / "include")
    zig = Path(sysconfig.get_path("platlib"), "ziglang", "zig")
    target = f"--target={architecture}-linux-gnu.{GLIBC}"
    # These replace the caller's own flags, which could tie the wheel to one kind of CPU.
    variables = {
        "CC": shlex.join([str(zig), "cc", target, *ZIG_FLAGS]),
        "CFLAGS": "",
        "LDFLAGS": shlex.join(["-s", str(HERE / "cpu_features.c")]),
    }
    settings = [f"-Ccmake.define.Python_INCLUDE_DIR={folder}/include", "-Cinstall.strip=false"]
    run("build", f"--outdir={folder}", *settings, str(ROOT), **variables)
    (native,) = folder.glob("*.whl")  # its tag names this machine's architecture
    run("wheel", "tags", "--remove", f"--platform-tag=linux_{architecture}", str(native))
    return next(folder.glob("*.whl"))


def main(architecture: str) -> None:
    if architecture not in ARCHITECTURES:
        sys.exit(f"error: the wheel is for {' or '.join(ARCHITECTURES)}, not {architecture!r}.")
    with tempfile.TemporaryDirectory() as folder:
        wheel = build(architecture, Path(folder))
        for old in ROOT.glob("dist/shmcache-*.whl"):
            old.unlink()
        # auditwheel gives the oldest tag that fits. With no patcher, it cannot add a library.
        run("auditwheel", "repair", "--patcher=none", f"--wheel-dir={ROOT}/dist", str(wheel))


if __name__ == "__main__":
    main(sys.argv[1])
