"""What usually stops a machine or a container from running a pool well, and the fix for each."""

from __future__ import annotations

import difflib
import os
import pwd
import re
import stat
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from shmcache._diagnostics import sharing
from shmcache._diagnostics.health import leak, symptoms
from shmcache._pool import limits
from shmcache._pool.copy_threads import configure_copy_threads
from shmcache._pool.creation import huge_page_fix
from shmcache._pool.limits import SIZE_STEP
from shmcache._pool.location import Location, group_name, user_name
from shmcache._pool.mapping import Pool
from shmcache._pool.prefault import gives_huge_pages, huge_page_size
from shmcache._pool.stats import ClientStats, Stats
from shmcache._util import procfs
from shmcache._util.sizes import GIB, MIB, MIN_POOL_BYTES, RelativeSize, format_size, size_flag
from shmcache._util.text import counted
from shmcache.errors import PoolNotFound, ShmCacheError

_SMALL_LIMIT = GIB  # below this, a limit is more likely a default than a choice
_EXAMPLE_SIZE = 8 * GIB
_NOTABLE_TABLES = 16 * MIB
_LAST_SYSTEM_UID = 999
_LEAK_SAMPLES = 5
_OTHER_POOLS = 3
_COMPARED_NAMESPACES = 64


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "failure"]
    detail: str
    fix: tuple[str, ...] = ()


def examine(location: Location, size: int | RelativeSize | None) -> list[Finding]:
    """Judge the pool that exists or, if there is none, one of `size`."""
    directory = location.directory
    if not os.path.isdir(directory):
        fix = "Mount a tmpfs there, or choose another --pool."
        return [Finding("file system", "failure", f"There is no folder {directory}.", (fix,))]
    configure_copy_threads()
    pool, state = _open(location, size)
    stats = pool.stats() if pool else None
    found = limits.find(directory)
    file = location.look()
    held = file.st_blocks * 512 if file else 0
    extra = 0 if stats and stats.daemon_alive else limits.DAEMON_BYTES
    if isinstance(size, RelativeSize):
        size = None if pool else limits.size_of(size, found, held=held, extra=extra)
    size = size or (pool.size if pool else None)
    fits = limits.round_down(limits.largest_pool(found, held=held, extra=extra))
    return [
        state,
        *_kind_of_mount(directory),
        *_memory_limits(found, size, held, extra),
        *_largest(fits),
        *_huge_pages(directory, size or max(fits, MIN_POOL_BYTES), fits, stats),
        _swap(directory),
        _permissions(location),
        remove_ipc(location, file.st_uid if file else os.geteuid()),
        *(_clients(pool) if pool else ()),
        *(_sharing(stats) if stats else ()),
    ]


def other_pools(location: Location) -> list[str]:
    """For a name that no pool has, a line on those that this user could mean, if there are any."""
    if "/" in location.name or location.look():
        return []
    prefix = os.path.basename(location.path).removesuffix(location.name)
    paths = Path(location.directory).glob(f"{prefix}?*")
    found = (Location(path.name.removeprefix(prefix), str(path)) for path in paths)
    flags = {it.name: it.flag for it in found if (file := it.look()) and not it.objection(file)}
    nearest = difflib.get_close_matches(location.name, flags, n=_OTHER_POOLS, cutoff=0)
    return [f"Did you mean {' or '.join(flags[name] for name in nearest)}?"] if nearest else []


def _from_error(check: str, status: Literal["warning", "failure"], message: str) -> Finding:
    cause, *fix = (line.strip() for line in message.split("\n"))
    return Finding(check, status, cause, tuple(fix))


def _open(location: Location, size: int | RelativeSize | None) -> tuple[Pool | None, Finding]:
    fix: tuple[str, ...]
    try:
        pool = Pool.open(location)
    except PoolNotFound as error:
        if location.look():
            return None, _from_error("pool", "warning", str(error))
        detail = f"There is none yet at {location.path}, so engines run uncached."
        wanted = size_flag(size if isinstance(size, int) else _EXAMPLE_SIZE)
        start = f"Start one: shmcache daemon {location.flag} --size {wanted}"
        fix = (start, *other_pools(location))
        # With a size, the question is whether a new pool would fit.
        return None, Finding("pool", "ok" if size else "warning", detail, fix)
    except ShmCacheError as error:
        return None, _from_error("pool", "failure", str(error))
    detail = f"{location.path} is a pool of {format_size(pool.size)}"
    if isinstance(size, int) and size // SIZE_STEP != pool.size // SIZE_STEP:
        fix = (f"To resize it, restart its daemon with --size {size_flag(size)}",)
        return pool, Finding("pool", "warning", f"{detail}, not {format_size(size)}.", fix)
    if pool.stats().daemon_alive:
        return pool, Finding("pool", "ok", f"{detail}, and its daemon runs.")
    start = f"Start one: shmcache daemon {location.flag} --size {size_flag(pool.size)}"
    detail += ". It works, but with no daemon it has no metrics and no tiers."
    return pool, Finding("pool", "warning", detail, (start,))


def _kind_of_mount(directory: str) -> Iterator[Finding]:
    mount = procfs.mount_of(directory)
    if mount and mount.kind not in ("tmpfs", "hugetlbfs"):
        detail = f"{directory} is on {mount.kind}, so the kernel would write the pool to disk."
        fix = "Put it on a tmpfs. Kubernetes: give the emptyDir medium: Memory."
        yield Finding("mount", "warning", detail, (fix,))


def _memory_limits(
    found: Sequence[limits.MemoryLimit], size: int | None, held: int, extra: int
) -> Iterator[Finding]:
    checks = {
        "file system": "file system",
        "huge pages": "hugetlbfs",
        "machine": "memory",
        "cgroup": "cgroup",
    }
    for kind, check in checks.items():
        of_kind = [limit for limit in found if limit.kind == kind]
        if not of_kind:
            if kind in ("file system", "cgroup"):
                yield Finding(check, "ok", "It sets no limit.")
            continue
        limit = min(of_kind, key=lambda limit: limit.largest(held, extra))
        detail = re.sub("^th", "Th", limit.describe())
        if limits.shortage([limit], size or MIN_POOL_BYTES, held=held, extra=extra):
            needed = limit.needed(size or _EXAMPLE_SIZE, held, extra)
            detail += f", but the pool needs {format_size(needed)}." if size else ": too little."
            yield Finding(check, "failure", detail, tuple(limit.fix(needed)))
        elif size is None and limit.largest(held, extra) < _SMALL_LIMIT:
            detail += f", which is little for KV. For a pool of {format_size(_EXAMPLE_SIZE)}:"
            fix = limit.fix(limit.needed(_EXAMPLE_SIZE, held, extra))
            yield Finding(check, "warning", detail, tuple(fix))
        else:
            yield Finding(check, "ok", f"{detail}.")


def _largest(fits: int) -> Iterator[Finding]:
    if fits >= MIN_POOL_BYTES:
        yield Finding("largest pool", "ok", f"Up to --size {size_flag(fits)} fits now.")


def _swap(directory: str) -> Finding:
    if procfs.may_swap(directory):
        detail = "A pool that is made here may be swapped out, and loads would wait for the disk."
        return Finding("swap", "warning", detail, (limits.SWAP_FIX,))
    return Finding("swap", "ok", "A pool that is made here is not swapped out.")


def _huge_bytes_of_new_pool(directory: str, size: int, fits: int) -> int:
    if (mount := procfs.mount_of(directory)) and mount.kind == "hugetlbfs":
        return size
    page = huge_page_size()
    # The trial takes one huge page, which may be more than a small container has to spare.
    if min(size, max(fits, MIN_POOL_BYTES)) < page or not gives_huge_pages(directory):
        return 0
    return size // page * page


def _huge_pages(directory: str, size: int, fits: int, stats: Stats | None) -> Iterator[Finding]:
    if stats:
        size, huge = stats.size_bytes, stats.huge_page_bytes
        detail = f"{huge / size:.0%} of the pool is in huge pages."
    else:
        try:
            huge = _huge_bytes_of_new_pool(directory, size, fits)
        except (OSError, ShmCacheError):
            fix = "Give this user room to write there, and run doctor again."
            yield Finding("huge pages", "warning", f"They cannot be tried in {directory}.", (fix,))
            return
        detail = f"The kernel gives {'them' if huge else 'none'} in {directory}."
    if 2 * huge >= size:
        yield Finding("huge pages", "ok", detail)
    else:
        yield Finding("huge pages", "warning", detail, (huge_page_fix(size),))
    cost = limits.page_tables(size - huge) + huge // huge_page_size() * 8
    detail = f"Each client pays up to {format_size(cost)} for a pool of {format_size(size)}."
    if cost < _NOTABLE_TABLES:
        yield Finding("page tables", "ok", detail)
    else:
        fix = "Use huge pages, or add that much to the memory limit of each engine process."
        yield Finding("page tables", "warning", detail, (fix,))


def _permissions(location: Location) -> Finding:
    me, file = user_name(os.geteuid()), location.look()
    if file is None:
        if os.access(location.directory, os.W_OK | os.X_OK, effective_ids=True):
            return Finding("permissions", "ok", f"The {me} may create the pool.")
        fix = "Mount it writable, or give it to this user. Kubernetes: set fsGroup."
        detail = f"The {me} cannot write in {location.directory}."
        return Finding("permissions", "failure", detail, (fix,))
    if problem := location.objection(file):
        return _from_error("permissions", "failure", problem)
    mode = stat.S_IMODE(file.st_mode)
    if problem := location.objection_of_engines(file):  # Root looks at another user's pool.
        note = "Root may administer this pool, but an engine that runs as root would refuse it: "
        return _from_error("permissions", "failure" if mode & 0o007 else "warning", note + problem)
    if mode & 0o007:
        detail = f"The mode is {mode:04o}, so any user may read or change what the pool holds."
        return Finding("permissions", "warning", detail, (f"Run: chmod o= {location.path}",))
    sharers = f" and the group {group_name(file.st_gid)}" if mode & 0o060 else " alone"
    detail = f"The mode is {mode:04o}: for {user_name(file.st_uid)}{sharers}."
    return Finding("permissions", "ok", detail)


def _logind_removes_ipc(root: Path) -> bool:
    """The last setting wins. Of two files with one name, the one nearer /etc is read."""
    folders = [root / top / "systemd" for top in ("usr/lib", "usr/local/lib", "run", "etc")]
    mains = [folder / "logind.conf" for folder in folders if (folder / "logind.conf").exists()]
    drop_ins = {p.name: p for folder in folders for p in folder.glob("logind.conf.d/*.conf")}
    text = "\n".join(map(procfs.read_text, [*mains[-1:], *(drop_ins[n] for n in sorted(drop_ins))]))
    settings = re.findall(r"^[ \t]*RemoveIPC[ \t]*=[ \t]*(\w+)", text, re.MULTILINE)
    return not settings or settings[-1].lower() not in ("no", "n", "false", "f", "off", "0")


def remove_ipc(location: Location, uid: int, root: Path = procfs.ROOT) -> Finding:
    """logind deletes an ordinary user's files in /dev/shm when their last session ends."""
    try:
        name = pwd.getpwuid(uid).pw_name
    except KeyError:
        name = str(uid)
    if not (root / "run/systemd/system").is_dir():
        safe = "No systemd is visible. From a container, check the host too."
    elif not location.path.startswith("/dev/shm/"):
        safe = "The pool is not in /dev/shm."
    elif uid <= _LAST_SYSTEM_UID:
        safe = f"logind leaves the files of the system user {name} alone."
    elif (root / "var/lib/systemd/linger" / name).exists():
        safe = f"The user {name} lingers, so logind leaves the pool alone."
    elif not _logind_removes_ipc(root):
        safe = "It is off."
    else:
        fix = (
            f"Run the daemon as a system user, or run: loginctl enable-linger {name}",
            "Or set RemoveIPC=no in /etc/systemd/logind.conf.",
        )
        detail = f"logind will delete the pool when the user {name} logs out."
        return Finding("RemoveIPC", "warning", detail, fix)
    return Finding("RemoveIPC", "ok", safe)


def _leakers(pool: Pool) -> list[ClientStats]:
    """A busy client has pins at one moment. One that leaks has them at every moment."""
    holders: list[ClientStats] = []
    for sample in range(_LEAK_SAMPLES):
        stats, before = pool.stats(), {client.id for client in holders}
        holders = [c for c in stats.clients if c.pins and (not sample or c.id in before)]
        # A pin is counted as expired only once a sweep or a store meets it. But if there are pins
        # and no bytes are pinned, those pins have expired too.
        if not holders or (stats.bytes.pinned and not stats.expired_pins):
            return []
        time.sleep(0.1)
    return holders


def _clients(pool: Pool) -> Iterator[Finding]:
    if count := len(pool.stats().clients):
        yield Finding("clients", "ok", f"The pool has {counted(count, 'client')}.")
    else:
        fix = (
            "If an engine runs, search its log for shmcache. It must name this pool, see this "
            "file, and run as a user who may open it."
        )
        yield Finding("clients", "warning", "No client is attached.", (fix,))
    found = [symptom for symptom in symptoms(pool.stats()) if symptom.topic != "leaks"]
    if leakers := _leakers(pool):
        found.insert(0, leak(leakers))
    else:
        yield Finding("leaks", "ok", "No client holds pins past their timeout.")
    for symptom in found:
        yield Finding(symptom.topic, "warning", symptom.cause, (symptom.fix,))


def _sharing(stats: Stats) -> Iterator[Finding]:
    attached = {client.namespace for client in stats.clients}
    notable = sharing.notable_namespaces(stats, _COMPARED_NAMESPACES)
    used = [it for it in notable if it.chunks or it.name in attached]
    for pair in sharing.differences(used):
        if pair.is_of_one_model:
            fields = "; ".join(map(pair.describe, pair.fields))
            detail = (
                f"The namespaces '{pair.namespace.name}' and '{pair.relative.name}' are of one "
                f"model but share nothing. They differ in {fields}."
            )
            yield Finding("sharing", "warning", detail, (sharing.advice(pair, used),))
