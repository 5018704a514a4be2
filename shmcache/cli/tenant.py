"""`shmcache tenant`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys

import click

from shmcache._pool.location import Location
from shmcache._pool.stats_reader import read_tenant
from shmcache._pool.tenants import name_of, tenant_of
from shmcache._util.sizes import format_size
from shmcache._util.text import counted
from shmcache.cli.options import Parsed, json_option, pool_option, print_json
from shmcache.cli.pools import open_pool
from shmcache.errors import PoolNotFound

_MOST_INPUT_BYTES = 1 << 20
_BOM = b"\xef\xbb\xbf"


def _read_salt() -> bytes:
    if sys.stdin is None:
        return b""
    if sys.stdin.isatty():
        return os.fsencode(click.prompt("salt", hide_input=True, err=True))
    raw = sys.stdin.buffer.read(_MOST_INPUT_BYTES + 1)
    if len(raw) > _MOST_INPUT_BYTES:
        raise ValueError("standard input is too long to be a salt.")
    if raw.startswith((b"\xff\xfe", b"\xfe\xff")):  # PowerShell saves text so.
        with contextlib.suppress(UnicodeError):
            raw = raw.decode("utf-16").encode()
    salt = raw.removeprefix(_BOM).strip(b"\r\n")
    if b"\n" in salt or b"\r" in salt:
        raise ValueError("standard input has several lines. Give one salt at a time.")
    return salt


def _parse_salt(text: str) -> int:
    """The tenant that has this salt. No message may quote the salt, which is a secret."""
    if not (salt := _read_salt() if text == "-" else os.fsencode(text)):
        raise ValueError("the salt is empty. Requests with no salt belong to no tenant.")
    # A request's salt may really be so, and its tenant must not be out of reach.
    if salt.startswith(_BOM) or (shown := salt.decode(errors="replace")) != shown.strip():
        click.echo(
            "warning: the salt begins or ends with white space, a line end or a byte order mark. "
            "That counts as a part of it, so without it the tenant is another.",
            err=True,
        )
    return tenant_of(salt)


SALT = Parsed("salt", _parse_salt)


class _SaltCommand(click.Command):
    """One random salt in 64 begins with a dash. click would take any h in it for -h."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.ignore_unknown_options, ctx.help_option_names = True, ["--help"]
        return super().parse_args(ctx, ["--help" if it == "-h" else it for it in args])


@click.command(cls=_SaltCommand)
@click.argument("number", metavar="SALT", type=SALT)
@pool_option
@json_option
def tenant(number: int, location: Location, as_json: bool) -> None:
    """Show a salt's hash, and what its tenant holds.

    With - as SALT, it is read from standard input. With no pool, only the hash is shown.
    """
    try:
        pool = open_pool(location)
        held = read_tenant(pool.handle, number)
    except PoolNotFound as error:
        click.echo(f"warning: {str(error).splitlines()[0]}", err=True)
        held = None
    if as_json:
        print_json(dataclasses.asdict(held) if held else {"hash": name_of(number)})
    elif held is None:
        click.echo(name_of(number))
    else:
        hits = "no lookups" if held.hit_ratio is None else f"{held.hit_ratio:.1%} hit ratio"
        click.echo(
            f"{held.hash}: {counted(held.chunks, 'chunk')}, {format_size(held.bytes)}, "
            f"{format_size(held.retained_bytes)} retained, {hits}"
        )
