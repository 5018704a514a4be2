"""Everything public is listed in surface.txt, and a line of it may never go.

To make something public, add its line. `python tests/test_surface.py` prints them all.
"""

import ast
import dataclasses
import enum
import inspect
import json
import tempfile
import typing
import uuid
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

import shmcache
from shmcache._daemon.metrics import metrics_of
from shmcache._pool.stats import TierStats
from shmcache.cli import main

LISTED = Path(__file__).with_name("surface.txt")
INTEGRATIONS = Path(shmcache.__file__).parent / "integrations"
PROTOCOLS = ("__contains__", "__enter__", "__bool__")
MADE_BY_CALLS = (shmcache.Cache, shmcache.Pin, shmcache.Reservation, shmcache.Stats)


def function(name, value):
    yield f"python {name}()"
    parameters = [p for p in inspect.signature(value).parameters.values() if p.name != "self"]
    for position, p in enumerate(parameters):
        place = "keyword" if p.kind is p.KEYWORD_ONLY else f"position {position}"
        yield f"python {name}() {place} {p.name}" + f"={p.default!r}" * (p.default is not p.empty)


def python_name(name, value):
    if not inspect.isclass(value):
        yield from function(name, value)
        return
    yield f"python {name}" + f" < {value.__base__.__name__}" * issubclass(value, Exception)
    if issubclass(value, enum.Enum):
        yield from (f"python {name}.{member.name}={bool(member)}" for member in value)
    elif not issubclass(value, Exception):
        if value not in MADE_BY_CALLS:
            yield from function(name, value)
        for member, item in vars(value).items():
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
    for command in (["check"], ["doctor"], ["size", str(folder)], ["replay", str(trace)]):
        output = CliRunner().invoke(main, [*command, "--json", "--pool", pool]).stdout
        yield from keys(f"json {command[0]} ", json.loads(output))
    yield from record("json stats ", shmcache.Stats)


def metrics(cache):
    cache.put("key", b"x")
    cache._pool.set_quotas({"*": 1 << 20})
    stats = dataclasses.replace(cache.stats(), tiers=(TierStats("disk", *[0] * 8),))
    for family in metrics_of(stats):
        for sample in family.samples:
            yield f"metric {sample.name} {','.join(sorted(sample.labels))}".strip()


def engine_settings():
    """Read from the source, since the engines are not installed here."""

    def constant(file, name):
        for node in ast.parse((INTEGRATIONS / file).read_text()).body:
            if isinstance(node, ast.Assign | ast.AnnAssign) and ast.unparse(node).startswith(name):
                parts = node.value.keys if isinstance(node.value, ast.Dict) else node.value.elts
                return [part.value for part in parts]
        raise AssertionError(f"{file} has no {name}")

    yield from (f"vllm setting {key}" for key in constant("vllm/_options.py", "_PARSERS"))
    yield from (f"vllm metric {key}" for key in constant("vllm/_metrics.py", "_TOTALS"))
    yield from (f"vllm drop reason {key}" for key in constant("vllm/_metrics.py", "_REASONS"))
    for engine in ("lmcache", "sglang"):
        yield from (f"{engine} class {name}" for name in constant(f"{engine}.py", "__all__"))
        yield from (f"{engine} setting {key}" for key in constant(f"{engine}.py", "_OPTIONS"))


def surface():
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from shmcache.integrations.transformers import PromptCache

    lines = {*commands(), *engine_settings(), *python_name("PromptCache", PromptCache)}
    for name in shmcache.__all__:
        lines.update(python_name(name, getattr(shmcache, name)))
    pool = f"test-{uuid.uuid4().hex[:12]}"
    try:
        with shmcache.create(pool, size="16MiB") as cache, tempfile.TemporaryDirectory() as folder:
            return lines | {*metrics(cache), *reports(pool, Path(folder))}
    finally:
        shmcache.destroy(pool)


def test_nothing_public_has_gone_and_nothing_is_public_by_accident():
    listed, found = set(LISTED.read_text().splitlines()), surface()
    assert not listed - found, "released programs may rely on these"
    assert not found - listed, "make these private, or list them and support them for good"


if __name__ == "__main__":
    print("\n".join(sorted(surface())))
