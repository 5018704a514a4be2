"""Makes the bundle: a folder that adds shmcache to a stock vLLM when it is on PYTHONPATH.

usage: build.py WHEEL FOLDER [PYTHON_VERSION...]
"""

import platform
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import Requirement

PYTHON_VERSIONS = [f"3.{minor}" for minor in range(10, 16)]
# Every vLLM has the first four. Only the daemon imports zstandard, which is large.
LEFT_OUT = {"click", "numpy", "prometheus-client", "rich", "zstandard"}
GLIBCS = ["2014", *(f"_2_{minor}" for minor in range(17, 29))]


def install_dependencies(requirements: list[Requirement], version: str, folder: Path) -> None:
    # pip would evaluate the markers for the Python that runs it.
    markers = {"python_version": version, "extra": ""}
    needed = [
        f"{each.name}{each.specifier}"
        for each in requirements
        if each.name not in LEFT_OUT and (each.marker is None or each.marker.evaluate(markers))
    ]
    flags = [f"--platform=manylinux{glibc}_{platform.machine()}" for glibc in GLIBCS]
    flags += [f"--python-version={version}", f"--target={folder}", "--only-binary=:all:"]
    flags += ["--quiet", "--no-compile", "--no-deps", "--root-user-action=ignore"]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, *needed], check=True)


def build(wheel: Path, bundle: Path, versions: list[str]) -> None:
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(bundle)
    # The metadata stays on PYTHONPATH, where vLLM looks for its plugins.
    (metadata,) = bundle.glob("*.dist-info")
    (bundle / "the-package").mkdir()
    (bundle / "shmcache").rename(bundle / "the-package/shmcache")
    (bundle / "shmcache").mkdir()
    shutil.copy(Path(__file__).with_name("loader.py"), bundle / "shmcache/__init__.py")
    requirements = [Requirement(text) for text in Distribution.at(metadata).requires or ()]
    for version in versions:
        install_dependencies(requirements, version, bundle / f"for-python{version}")


if __name__ == "__main__":
    build(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:] or PYTHON_VERSIONS)
