"""The package installs as users install it, and then runs away from the checkout.

`make test-install` runs these. PYTHONS lists the interpreters to try the wheel on. No Docker is
needed: the Dockerfile's commands run here, with a virtual environment in the place of each image.
"""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from dockerfile_stages import stages
from pages import code_blocks

ROOT = Path(__file__).parents[2]
PYTHONS = os.environ.get("PYTHONS", "").split() or [sys.executable]
FROM_SOURCE, FROM_GIT, MAKE_WHEEL, FROM_WHEEL = code_blocks("operating/install.md", "sh")
# What needs no engine, and no file of the checkout but the manual.
PORTABLE_TESTS = ["tests/client", "tests/cli", "tests/daemon/test_daemon_life.py"]
# The wheel has a different compiler from the source build, so one Python runs these as well.
TESTS_OF_THE_C = ["tests/pool/hazards", "tests/pool/test_copy.py"]
COMPILER = re.compile(r"(.*-)?(cc|gcc|[cg]\+\+|clang(\+\+)?|c[89]9|as|ld)([-.].*)?")


def run(*command, cwd, succeeds=True, **variables):
    kept = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=kept | variables,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout


def new_environment(python, folder):
    run(python, "-m", "venv", "venv", cwd=folder)
    return folder / "venv" / "bin"


def shell(script, programs, cwd, PATH=os.environ["PATH"], **options):
    """Runs a script in the environment that `programs` belongs to."""
    return run("sh", "-ec", script, cwd=cwd, PATH=f"{programs}:{PATH}", PIP_COMPILE="0", **options)


def assert_works(programs, pool, folder):
    code = f"import shmcache; shmcache.create({pool!r}, size='16MiB').put('key', b'value')"
    run(programs / "python", "-c", code, cwd=folder)
    assert "1 chunk" in run(programs / "shmcache", "check", "--pool", pool, cwd=folder)


@pytest.fixture(scope="module")
def no_compiler(tmp_path_factory):
    """Variables under which pip finds no compiler, and no wheel that it has built before."""
    folder = tmp_path_factory.mktemp("bin")
    for program in Path("/usr/bin").iterdir():
        if not COMPILER.fullmatch(program.name):
            (folder / program.name).symlink_to(program)
    assert not any(shutil.which(name, path=folder) for name in ("cc", "gcc", "clang"))
    return {"PATH": str(folder), "CC": "false", "PIP_NO_CACHE_DIR": "1"}


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A fresh copy of the checkout, in which `make wheel` has run."""
    folder = tmp_path_factory.mktemp("clone")
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    (folder / "dist").mkdir()
    (folder / "dist/shmcache-0.0.0-cp310-abi3-linux_x86_64.whl").touch()
    shell(MAKE_WHEEL, Path(sys.executable).parent, folder, MAKEFLAGS="")
    assert not (folder / ".venv").exists()
    yield folder
    shutil.rmtree(folder)  # the compiler takes 400 MB


@pytest.fixture(scope="module")
def wheel(clone):
    (wheel,) = clone.glob("dist/*")
    return wheel


def metadata(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        return archive.read(name).decode()


def test_auditwheel_accepts_the_wheel_as_manylinux(wheel, clone):
    tag = f"manylinux_2_17_{platform.machine()}"
    assert "-cp310-abi3-" in wheel.name
    assert tag in wheel.name
    report = " ".join(run("build/wheel-tools/bin/auditwheel", "show", wheel, cwd=clone).split())
    assert f'is consistent with the following platform tag: "{tag}"' in report


def test_wheel_holds_only_the_package_and_takes_memcpy_from_glibc(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        assert all(re.match(r"shmcache(/|-.*\.dist-info/)", name) for name in archive.namelist())
        assert "shmcache/py.typed" in archive.namelist()
        extension = archive.extract("shmcache/_native.abi3.so", tmp_path)
    dynamic = run("readelf", "--dynamic", extension, cwd=tmp_path).splitlines()
    needed = {line.split("[")[1].split(".")[0] for line in dynamic if "(NEEDED)" in line}
    assert {name for name in needed if not name.startswith("ld-")} <= {"libc", "libm", "libpthread"}
    assert "UND memcpy@GLIBC" in run("readelf", "--dyn-syms", "--wide", extension, cwd=tmp_path)


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
@pytest.mark.parametrize("python", PYTHONS)
def test_every_dependency_has_a_wheel(wheel, python, architecture, tmp_path):
    required = re.findall(r"(?m)^Requires-Dist: ([^;\n]*)$", metadata(wheel))
    assert required
    glibcs = ["2014", *(f"_2_{minor}" for minor in range(17, 29))]
    flags = [f"--platform=manylinux{glibc}_{architecture}" for glibc in glibcs]
    version = run(python, "--version", cwd=tmp_path).split()[1].rpartition(".")[0]
    flags += [f"--python-version={version}", "--only-binary=:all:"]
    run(sys.executable, "-m", "pip", "download", *flags, *required, cwd=tmp_path)


@pytest.mark.parametrize("python", PYTHONS)
def test_wheel_passes_the_tests_with_no_compiler(clone, python, no_compiler, tmp_path):
    programs = new_environment(python, tmp_path)
    shell(f"{FROM_WHEEL}pip install pytest", programs, clone, **no_compiler)
    for folder in ("tests", "docs", ".ci"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    with (tmp_path / ".ci" / "expected-skips").open("a") as skips:
        skips.write("could not import 'torch'\n")
        skips.write("os.memfd_create\nos.pidfd_open\n")  # conda-forge builds Python without them
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    tests = PORTABLE_TESTS + (TESTS_OF_THE_C if python == PYTHONS[-1] else [])
    assert " passed" in run(programs / "pytest", "-q", *tests, cwd=tmp_path, **no_compiler)


def run_stage(name, programs, clone, no_compiler, succeeds=True):
    """Runs a stage's one command. `programs` stands for the base image's Python."""
    assert stages()["wheel"] == [("WORKDIR", "/src"), ("COPY", ". ."), ("RUN", MAKE_WHEEL.strip())]
    (command,) = (text for instruction, text in stages()[name] if instruction == "RUN")
    mount = r"--mount=type=bind,from=wheel,source=/src/(\w+),target=(\S+)(.*)"
    source, target, script = re.fullmatch(mount, command).groups()
    script = script.replace(" /tmp/", " ./").replace(f" {target}/", f" {clone / source}/")
    shell(script, programs, programs.parent, succeeds=succeeds, **no_compiler)


def test_dockerfile_installs_the_daemon(clone, no_compiler, tmp_path, pool_name):
    programs = new_environment(PYTHONS[-1], tmp_path)
    run_stage("daemon", programs, clone, no_compiler)
    assert_works(programs, pool_name, tmp_path)


def test_dockerfile_changes_no_package_of_vllm(clone, no_compiler, tmp_path, pool_name):
    def installed():
        listing = json.loads(run(programs / "pip", "list", "--format=json", cwd=tmp_path))
        return {(package["name"], package["version"]) for package in listing}

    programs = new_environment(PYTHONS[-1], tmp_path)
    shell("pip install click==8.0.4", programs, tmp_path)  # too old for shmcache
    before = installed()
    run_stage("vllm", programs, clone, no_compiler, succeeds=False)
    assert installed() == before

    shell("pip install click==8.1.7", programs, tmp_path)
    before = installed()
    run_stage("vllm", programs, clone, no_compiler)
    assert installed() > before
    assert_works(programs, pool_name, tmp_path)


@pytest.mark.parametrize("python", PYTHONS)
def test_bundle_adds_shmcache_and_replaces_no_package(clone, wheel, python, tmp_path, pool_name):
    version = run(python, "--version", cwd=tmp_path).split()[1].rpartition(".")[0]
    bundle = tmp_path / "bundle"
    run("build/wheel-tools/bin/python", "deploy/bundle/build.py", wheel, bundle, version, cwd=clone)
    programs = new_environment(python, tmp_path)
    shell("pip install click numpy rich xxhash", programs, tmp_path)
    code = f"""
import shmcache, xxhash
from importlib.metadata import entry_points
shmcache.create({pool_name!r}, size='16MiB').put('key', b'value')
print(xxhash.__file__, entry_points(group='vllm.general_plugins')['shmcache'].load().__name__)
"""
    options = {"cwd": tmp_path, "PYTHONPATH": str(bundle)}
    xxhash, plugin = run(programs / "python", "-c", code, **options).split()
    assert (Path(xxhash).is_relative_to(programs.parent), plugin) == (True, "register")
    check = ["-m", "shmcache", "check", "--pool", pool_name]
    assert "1 chunk" in run(programs / "python", *check, **options)


def test_systemd_recipe_installs_the_wheel(clone, no_compiler, tmp_path, pool_name):
    (block,) = (text for text in code_blocks("operating/deploy.md", "sh") if "systemctl" in text)
    line = block.splitlines()[0].replace("/opt/", f"{tmp_path}/").replace("python3", PYTHONS[-1])
    run("sh", "-c", line, cwd=clone, PIP_COMPILE="0", **no_compiler)
    assert_works(tmp_path / "shmcache/bin", pool_name, tmp_path)


@pytest.mark.parametrize("command", [FROM_SOURCE, FROM_GIT], ids=["checkout", "git"])
def test_source_installs_the_command_without_torch(command, tmp_path, pool_name):
    programs = new_environment(PYTHONS[-1], tmp_path)
    shell(command.replace("URL", ROOT.as_uri()), programs, ROOT)
    assert list(tmp_path.glob("venv/lib/*/site-packages/shmcache/_native.abi3.so"))
    assert_works(programs, pool_name, tmp_path)
    assert "torch" not in run(programs / "pip", "freeze", cwd=tmp_path)


def test_readme_begins_with_the_install_from_source():
    first_line = code_blocks("../README.md", "sh")[0].splitlines()[0]
    assert first_line.partition("#")[0].strip() == FROM_SOURCE.strip()


def test_the_extras_of_the_manual_exist(wheel):
    page = (ROOT / "docs/operating/install.md").read_text()
    listed = set(re.findall(r"(?m)^\| `(\w+)` \| (\S+)", page))
    extras = re.findall(r"""Requires-Dist: ([\w-]+).*extra == ["'](\w+)""", metadata(wheel))
    assert listed == {(extra, package) for package, extra in extras}
