"""`shmcache daemon`."""

from __future__ import annotations

import grp
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import click

from shmcache._daemon.main import Daemon, Settings
from shmcache._pool.copy_threads import configure_copy_threads
from shmcache._pool.creation import PoolConfig
from shmcache._pool.location import Location
from shmcache._pool.mapping import MAX_QUOTAS, encode_namespace
from shmcache._pool.tenants import Tenancy
from shmcache._tiers import TierConfig
from shmcache._tiers.compression import MODES, Mode
from shmcache._util import procfs
from shmcache._util.durations import parse_seconds
from shmcache._util.sizes import KIB, MIB, RelativeSize, parse_large_size, parse_pool_request
from shmcache._util.text import normalize
from shmcache.cli.options import SECONDS, Parsed, pool_option

_Command = TypeVar("_Command", bound=Callable[..., Any])


def _address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]:|([A-Za-z0-9_.-]*):)?([0-9]{1,5})", text.strip())
    if not match or int(match[3]) > 65535:
        raise ValueError(
            f"{text!r} is not a port or HOST:PORT. Write it like 9464, 0.0.0.0:9464 or [::]:9464."
        )
    return match[1] or match[2] or "127.0.0.1", int(match[3])


def _group(text: str) -> int:
    name = text.strip()
    if re.fullmatch("[0-9]{1,10}", name) and int(name) < 2**32 - 1:
        return int(name)
    try:
        return grp.getgrnam(name).gr_gid
    except KeyError:
        raise ValueError(f"there is no group {name!r}. Create it, or give its number.") from None


def _nodes(text: str) -> tuple[int, ...]:
    if normalize(text) == "all":
        return ()
    nodes, usable = procfs.parse_nodes(text), procfs.memory_nodes()
    if missing := set(nodes) - set(usable):
        listed = ",".join(map(str, usable))
        raise ValueError(f"this process cannot use NUMA node {min(missing)}, only {listed}.")
    return tuple(nodes)


def _quota(text: str) -> tuple[str, int]:
    glob, _, size = text.rpartition("=")
    if not glob.strip():
        raise ValueError(f"{text!r} is not NAMESPACE=SIZE. Write it like 'Qwen/*=16GiB'.")
    encode_namespace(glob.strip())
    return glob.strip(), parse_large_size(size, least=4 * KIB, what="a quota")


def _max_age(text: str) -> int:
    if not 1 <= (seconds := parse_seconds(text)) <= 10 * 365 * 86400:
        raise ValueError(f"{text!r} is not from 1 s to 10 years. For no limit, leave it out.")
    return int(seconds)


class _PoolSize(Parsed):
    def get_missing_message(self, *_: Any, **__: Any) -> str:  # its arguments vary with click
        return "Give one like --size 8GiB; `shmcache doctor` shows the largest that fits."


class _Quota(Parsed):
    def split_envvar_value(self, rv: str) -> list[str]:
        """Split only ahead of the next NAMESPACE=, since a size may hold a space or a comma."""
        return re.split(r"[,;\s]+(?=[^,;\s=]+\s*=)", rv.strip())


class _Folder(Parsed):
    def split_envvar_value(self, rv: str) -> list[str]:
        """Split as in PATH, but only ahead of a whole path, since a name may hold a colon."""
        return re.split(r":(?=[/~])", rv)


class _DriveSize(Parsed):
    def split_envvar_value(self, rv: str) -> list[str]:
        return rv.split(":")


def _size_of(what: str, least: int) -> Parsed:
    return Parsed("size", lambda text: parse_large_size(text, least=least, what=what))


def _flag(name: str, text: str, **settings: Any) -> Callable[[_Command], _Command]:
    variable = "SHMCACHE_" + name.upper().replace("-", "_")
    return click.option(f"--{name}", envvar=variable, help=text, show_default=True, **settings)


def _compression_flag(tier: str) -> Callable[[_Command], _Command]:
    return _flag(
        f"{tier}-compression",
        f"With auto, compress unless that holds the {tier} tier back.",
        type=click.Choice(MODES, case_sensitive=False),
        default="auto",
    )


@click.command(epilog="Each option can also come from a variable: SHMCACHE_SIZE, SHMCACHE_RM...")
@pool_option
@_flag(
    "size",
    "All the memory of the pool: 64GiB, auto, or 80% of what fits.",
    type=_PoolSize("size", parse_pool_request),
    required=True,
)
@_flag("rm", "Remove the pool on exit.", is_flag=True)
@_flag(
    "pin-timeout",
    "How long a pin, lease or reservation may last.",
    type=SECONDS,
    default="30",
)
@_flag(
    "min-chunk",
    "The pool has room for one key per this many bytes.",
    type=_size_of("it", 4 * KIB),
    default="64KiB",
)
@_flag(
    "metrics",
    "Serve /metrics, /livez and /readyz. A bare port means loopback.",
    type=Parsed("[host:]port", _address),
)
@_flag(
    "group", "Share the pool with this group: mode 0660, not 0600.", type=Parsed("group", _group)
)
@_flag(
    "huge-pages",
    "With on, make no pool that has none.",
    type=click.Choice(["auto", "on", "off"], case_sensitive=False),
    default="auto",
)
@_flag(
    "numa",
    "Spread over these NUMA nodes: 0, 0-1, or all that have CPUs.",
    type=Parsed("nodes", _nodes),
    default="all",
)
@_flag(
    "quota",
    "Limit each namespace that matches a glob. May be repeated.",
    type=_Quota("namespace=size", _quota),
    multiple=True,
)
@_flag("tenant-quota", "Limit each tenant, over all namespaces.", type=_size_of("a quota", 4 * KIB))
@_flag(
    "max-age",
    "Erase KV this long after it was computed, in every tier: 90m, 24h, 7d.",
    type=Parsed("duration", _max_age),
)
@_flag(
    "disk",
    "Keep chunks in this folder too. May be repeated, once for each drive.",
    type=_Folder("dir", str),
    multiple=True,
)
@_flag(
    "disk-size",
    "The most that each --disk may hold. Give one size, or one for each.",
    type=_DriveSize("size", lambda text: parse_large_size(text, least=MIB, what="a disk tier")),
    multiple=True,
)
@_compression_flag("disk")
@_flag(
    "warm",
    "Refill a new pool from the disk, in the background.",
    type=click.Choice(["on", "off"], case_sensitive=False),
    default="on",
)
@_flag("remote", "Keep chunks in Valkey or Redis too.", metavar="URL")
@_compression_flag("remote")
@_flag(
    "log-level",
    "What to log on stderr.",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
)
def daemon(
    location: Location,
    size: int | RelativeSize,
    rm: bool,
    pin_timeout: float,
    min_chunk: int,
    metrics: tuple[str, int] | None,
    group: int | None,
    huge_pages: str,
    numa: tuple[int, ...],
    quota: tuple[tuple[str, int], ...],
    tenant_quota: int | None,
    max_age: int | None,
    disk: tuple[str, ...],
    disk_size: tuple[int, ...],
    disk_compression: Mode,
    warm: str,
    remote: str | None,
    remote_compression: Mode,
    log_level: str,
) -> None:
    """Create, adopt or resize a pool, and look after it."""
    quotas = dict(quota)
    if len(quotas) < len(quota):
        raise click.UsageError("--quota names one namespace twice. Give each one size.")
    if len(quotas) > MAX_QUOTAS:
        raise click.UsageError(f"--quota can be given {MAX_QUOTAS} times. Use globs.")
    try:
        configure_copy_threads()
        tiers = TierConfig(
            disk, disk_size, remote, disk_compression, remote_compression, warm=warm == "on"
        )
        pool_config = replace(
            PoolConfig.of(size, pin_timeout, min_chunk),
            huge_pages=huge_pages != "off",
            require_huge_pages=huge_pages == "on",
            group=group,
            nodes=numa,
        )
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    tenancy = Tenancy(tenant_quota or 0, max_age or 0)
    Daemon(Settings(location, pool_config, quotas, tiers, metrics, rm, log_level, tenancy)).run()
