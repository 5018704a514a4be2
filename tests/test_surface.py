"""Everything public is listed in surface.txt, and a line of it may never go.

To make something public, add its line. `python tests/test_surface.py` prints them all.
"""

import ast
import builtins
import dataclasses
import enum
import functools
import importlib.abc
import importlib.machinery
import importlib.metadata
import inspect
import json
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
import typing
import uuid
from pathlib import Path
from unittest import mock

import click
import pytest
from click.testing import CliRunner

import shmcache
from shmcache._daemon.metrics import metrics_of
from shmcache._pool.stats import TierStats
from shmcache._pool.tenants import Tenancy
from shmcache.cli import main

LISTED = Path(__file__).with_name("surface.txt")
PACKAGE = Path(shmcache.__file__).parent
INTEGRATIONS = "shmcache.integrations."
ENGINES = ("aibrix_kvcache", "lmcache", "msgspec", "sglang", "torch", "transformers", "vllm")
#: The modules and the constants that list the integrations' public names of each kind.
TABLES = {
    "vllm setting": ("vllm._options", "_PARSERS"),
    "vllm request setting": ("vllm._scheduler.controls", "_PARSERS"),
    "vllm metric": ("vllm._metrics", "_TOTALS"),
    "vllm drop reason": ("vllm._metrics", "_REASONS"),
    "lmcache setting": ("lmcache._namespace", "PARSERS"),
    "sglang setting": ("sglang._namespace", "PARSERS"),
}
OTHER_TYPES = {
    *dir(builtins),
    "...",
    "Future",
    "Iterable",
    "Mapping",
    "Sequence",
    "torch.Tensor",
}
PROTOCOLS = ("__contains__", "__enter__", "__bool__")
MADE_BY_CALLS = (shmcache.Cache, shmcache.Pin, shmcache.Reservation)


def function(name, value):
    yield f"python {name}()"
    parameters = [p for p in inspect.signature(value).parameters.values() if p.name != "self"]
    for position, p in enumerate(parameters):
        place = "keyword" if p.kind is p.KEYWORD_ONLY else f"position {position}"
        yield f"python {name}() {place} {p.name}" + f"={p.default!r}" * (p.default is not p.empty)


def is_alias(value):
    return typing.get_origin(value) is not None


def python_name(name, value):
    if is_alias(value):
        yield f"python {name}"
        return
    if not inspect.isclass(value):
        yield from function(name, value)
        return
    yield f"python {name}" + f" < {value.__base__.__name__}" * issubclass(value, Exception)
    if issubclass(value, enum.Enum):
        yield from (f"python {name}.{member.name}={bool(member)}" for member in value)
    elif not issubclass(value, Exception):
        if value not in MADE_BY_CALLS and not dataclasses.is_dataclass(value):
            yield from function(name, value)
        members = {key: item for base in value.__mro__[::-1] for key, item in vars(base).items()}
        for member, item in members.items():
            if member in PROTOCOLS or (not member.startswith("_") and not callable(item)):
                yield f"python {name}.{member}"
            elif not member.startswith("_"):
                yield from function(f"{name}.{member}", item)


def record(path, kind):
    for field, inner in typing.get_type_hints(kind).items():
        yield f"{path}{field}"
        for part in (inner, *typing.get_args(inner)):
            if dataclasses.is_dataclass(part):
                yield from record(f"{path}{field}.", part)


def keys(path, value):
    if isinstance(value, list):
        for item in value:
            yield from keys(path, item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}{key}"
            yield from keys(f"{path}{key}.", item)


def commands():
    context = click.Context(main)
    for name in main.list_commands(context):
        for parameter in main.get_command(context, name).params:
            is_flag = isinstance(parameter, click.Option)
            yield from (f"command {name} {flag}" for flag in parameter.opts if is_flag)
            if parameter.envvar:
                yield f"command {name} ${parameter.envvar}"


def reports(pool, folder):
    (trace := folder / "trace").write_text('{"hash_ids": [1]}')
    config = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 64}
    (folder / "config.json").write_text(json.dumps(config))
    for command in (
        ["check"],
        ["doctor"],
        ["tenant", "salt"],
        ["size", str(folder)],
        ["replay", str(trace)],
    ):
        output = CliRunner().invoke(main, [*command, "--json", "--pool", pool]).stdout
        yield from keys(f"json {command[0]} ", json.loads(output))
    yield from record("json stats ", shmcache.Stats)


def metrics(cache):
    cache.put("key", b"x", tenant="salt")
    cache._pool.set_tenancy(Tenancy(1 << 20, 3600))
    cache._pool.set_quotas({"*": 1 << 20})
    stats = cache.stats()
    tokens = shmcache.TokenStats(*[1] * len(dataclasses.fields(shmcache.TokenStats)))
    stats = dataclasses.replace(
        stats,
        tiers=(TierStats("disk", *[0] * 8),),
        clients=[dataclasses.replace(each, copy_method="batch") for each in stats.clients],
        namespaces=[dataclasses.replace(each, tokens=tokens) for each in stats.namespaces],
    )
    for family in metrics_of(stats):
        for sample in family.samples:
            yield f"metric {sample.name} {','.join(sorted(sample.labels))}".strip()


class StandIn(type):
    """Stands for any class, function or constant of an engine."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return StandIn(name, (), {})

    def __call__(cls, *arguments, **options):
        return cls

    def __getitem__(cls, item):
        return cls


class EngineFinder(importlib.abc.Loader):
    """Makes every module of an engine importable, whether or not the engine is installed."""

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in ENGINES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        module.__getattr__ = functools.partial(StandIn.__getattr__, StandIn)


def integrations():
    """Import each path that users write in their settings. Run this in a process of its own."""
    sys.meta_path.insert(0, EngineFinder())
    importlib.import_module("vllm").__version__ = "0.36.0"
    for found in pkgutil.walk_packages([str(PACKAGE / "integrations")], INTEGRATIONS):
        if "._" in found.name:
            continue
        yield f"module {found.name}"
        engine, module = found.name.split(".")[2], importlib.import_module(found.name)
        for name in getattr(module, "__all__", ()):
            value = getattr(module, name)
            yield f"module {found.name}:{name}"
            if isinstance(value, StandIn):  # It derives from an engine's class, which defines it.
                yield f"{engine} class {name}"
            else:
                yield from python_name(name if name[0].isupper() else f"{engine}.{name}", value)
    for kind, (module, table) in TABLES.items():
        names = getattr(importlib.import_module(INTEGRATIONS + module), table)
        yield from (f"{kind} {name}" for name in names)
    yield from vllm_connectors()


def vllm_connectors():
    """Run the plugin as vLLM does, and follow what it registers."""
    factory = importlib.import_module("vllm.distributed.kv_transfer.kv_connector.factory")
    factory.KVConnectorFactory = mock.Mock()
    for entry in importlib.metadata.distribution("shmcache").entry_points:
        yield f"entry point {entry.group} {entry.name} = {entry.value}"
        if entry.group == "vllm.general_plugins":
            entry.load()()
    for call in factory.KVConnectorFactory.register_connector.call_args_list:
        name, module, class_name = call.args
        assert inspect.isclass(getattr(importlib.import_module(module), class_name))
        yield f"vllm connector {name} = {module}:{class_name}"


def environment_variables():
    """Those of the commands' options are listed with the commands."""
    for file in PACKAGE.rglob("*.py"):
        for name in re.findall(r"""["'](SHMCACHE_[A-Z0-9_]+)["']""", file.read_text()):
            yield f"environment ${name}"


def surface():
    code = "import test_surface; print(*test_surface.integrations(), sep='\\n')"
    env = os.environ | {"PYTHONPATH": str(LISTED.parent)}
    output = subprocess.check_output([sys.executable, "-c", code], env=env, text=True, timeout=120)
    lines = {*commands(), *output.splitlines(), *environment_variables()}
    for name in shmcache.__all__:
        lines.update(python_name(name, getattr(shmcache, name)))
    pool = f"test-{uuid.uuid4().hex[:12]}"
    try:
        with shmcache.create(pool, size="16MiB") as cache, tempfile.TemporaryDirectory() as folder:
            return lines | {*metrics(cache), *reports(pool, Path(folder))}
    finally:
        shmcache.destroy(pool)


@pytest.mark.parametrize("name", shmcache.__all__)
def test_public_name_has_docstrings_and_only_exported_types(name):
    """This reads the source, as an IDE does. Some methods are replaced by C at run time."""
    if is_alias(value := getattr(shmcache, name)):
        return
    (definition,) = ast.parse(inspect.getsource(value)).body
    methods = [node for node in definition.body if isinstance(node, ast.FunctionDef)]
    for node in [definition, *(method for method in methods if not method.name.startswith("_"))]:
        assert ast.get_docstring(node), node.name
        if isinstance(node, ast.FunctionDef):
            parameters = node.args.args + node.args.kwonlyargs
            types = [node.returns, *(each.annotation for each in parameters if each.arg != "self")]
            # No signature can know a chunk's dtype, or the type of each value in a JSON object.
            text = re.sub(r"npt.NDArray.Any.|dict.str, Any.", "", " ".join(map(ast.unparse, types)))
            assert set(re.findall(r"[\w.]+", text)) <= {*shmcache.__all__, *OTHER_TYPES}, node.name


def test_nothing_public_has_gone_and_nothing_is_public_by_accident():
    listed, found = set(LISTED.read_text().splitlines()), surface()
    assert not listed - found, "released programs may rely on these"
    assert not found - listed, "make these private, or list them and support them for good"


if __name__ == "__main__":
    print("\n".join(sorted(surface())))
