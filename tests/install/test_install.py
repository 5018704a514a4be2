"""The package installs as users install it, and then runs away from the checkout.

`make test-install` runs these. PYTHONS lists the interpreters to try the wheel on.
"""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PYTHONS = os.environ.get("PYTHONS", "").split() or [sys.executable]
# What needs no engine, and no file of the checkout but the manual.
PORTABLE_TESTS = ["tests/client", "tests/cli", "tests/daemon/test_daemon_life.py"]


def run(*command, cwd):
    kept = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=kept, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def new_environment(python, folder, *requirements):
    run(python, "-m", "venv", "venv", cwd=folder)
    run("venv/bin/pip", "install", "-q", "--no-compile", *requirements, cwd=folder)
    return folder / "venv" / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """`build` makes the sdist, and then the wheel from the sdist alone."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return wheel


def test_one_wheel_serves_every_python_and_links_only_to_libc(wheel, tmp_path):
    assert "-cp310-abi3-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        assert all(name.startswith("shmcache") for name in archive.namelist())
        assert "shmcache/py.typed" in archive.namelist()
        extension = archive.extract("shmcache/_native.abi3.so", tmp_path)
    dynamic = run("readelf", "--dynamic", extension, cwd=tmp_path).splitlines()
    needed = {line.split("[")[1].split(".")[0] for line in dynamic if "(NEEDED)" in line}
    assert {name for name in needed if not name.startswith("ld-")} <= {"libc", "libm", "libpthread"}


@pytest.mark.parametrize("python", PYTHONS)
def test_wheel_passes_the_tests_away_from_the_checkout(wheel, python, tmp_path):
    programs = new_environment(python, tmp_path, wheel, "pytest")
    for folder in ("tests", "docs", ".ci"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    with (tmp_path / ".ci" / "expected-skips").open("a") as skips:
        skips.write("could not import 'torch'\n")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    report = run(programs / "pytest", "-q", *PORTABLE_TESTS, cwd=tmp_path)
    assert " passed" in report


def test_git_url_installs_the_command_without_torch(tmp_path, pool_name):
    programs = new_environment(PYTHONS[-1], tmp_path, f"git+{ROOT.as_uri()}")
    assert list(tmp_path.glob("venv/lib/*/site-packages/shmcache/_native.abi3.so"))
    code = f"import shmcache; shmcache.create({pool_name!r}, size='16MiB').put('key', b'value')"
    run(programs / "python", "-c", code, cwd=tmp_path)
    assert "1 chunk" in run(programs / "shmcache", "check", "--pool", pool_name, cwd=tmp_path)
    assert "torch" not in run(programs / "pip", "freeze", cwd=tmp_path)
