"""Options and kinds of value that several commands share."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import click

from shmcache._pool.location import Location
from shmcache._sizing.model_config import parse_dtype
from shmcache._util.durations import parse_seconds


class Parsed(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    """A value read by a function, whose `ValueError` becomes a usage error."""

    def __init__(self, name: str, parse: Callable[[str], Any]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str):
            return value
        try:
            return self._parse(value)
        except ValueError as error:
            source = ctx.get_parameter_source(param.name or "") if ctx and param else None
            if param and source is click.core.ParameterSource.ENVIRONMENT:
                raise click.BadParameter(str(error), param_hint=f"${param.envvar}") from None
            self.fail(str(error), param, ctx)


SECONDS = Parsed("seconds", lambda text: parse_seconds(text, most=86400, allow_zero=False))

pool_option = click.option(
    "--pool",
    "location",
    type=Parsed("pool", Location.of),
    default="default",
    envvar="SHMCACHE_POOL",
    help="A name, or the path of a file on a tmpfs.  [default: $SHMCACHE_POOL, else default]",
)
kv_dtype_option = click.option(
    "--kv-dtype",
    type=Parsed("dtype", lambda name: None if name.lower() == "auto" else parse_dtype(name)),
    help="float32, bfloat16, float16, fp8 or int8.  [default: the config's]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def print_json(value: Any) -> None:
    click.echo(json.dumps(value, indent=2))
