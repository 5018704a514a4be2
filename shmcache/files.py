"""Where a pool's file is, and opening and removing it."""

from __future__ import annotations

import contextlib
import os
import stat
from dataclasses import dataclass

import posix_ipc

from shmcache.errors import PoolInvalid, PoolNotFound

PoolArgument = str | os.PathLike[str] | None

_SHARED_MEMORY = "/dev/shm"


@dataclass(frozen=True)
class Location:
    """A pool as the user named it, and its file."""

    name: str
    path: str

    @classmethod
    def of(cls, pool: PoolArgument) -> Location:
        if pool is None:
            pool = os.environ.get("SHMCACHE_POOL") or "default"
        elif isinstance(pool, os.PathLike):
            pool = os.path.abspath(pool)
        if not isinstance(pool, str):
            raise TypeError(f"pool must be a name or a path, not {type(pool).__name__}")
        if not pool or "\0" in pool or ("/" not in pool and len(os.fsencode(pool)) > 240):
            raise ValueError(f"a pool's name must be 1 to 240 bytes with no NUL, not {pool!r}")
        if "/" in pool:
            return cls(pool, os.path.abspath(pool))
        return cls(pool, f"{_SHARED_MEMORY}/shmcache.{pool}")

    def open(self, *, create: bool = False) -> int:
        """A descriptor for reading and writing, which the caller closes."""
        try:
            fd = self._open(create)
        except (FileNotFoundError, posix_ipc.ExistentialError):
            raise self.not_found() from None
        except (OSError, ValueError, posix_ipc.Error) as error:
            raise PoolInvalid(f"cannot open {self.path}: {error}") from None
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            os.close(fd)
            raise PoolInvalid(f"{self.path} is not a pool: it is not a regular file")
        return fd

    def _open(self, create: bool) -> int:
        flags = os.O_CREAT if create else 0
        if "/" in self.name:
            return os.open(self.path, flags | os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
        return int(posix_ipc.SharedMemory(f"/shmcache.{self.name}", flags, 0o600).fd)

    def not_found(self) -> PoolNotFound:
        return PoolNotFound(
            f"there is no pool '{self.name}' ({self.path}).\n"
            f"  Start one: shmcache daemon --pool {self.name} --size 8GiB"
        )

    def leads_to(self, file: os.stat_result) -> bool:
        try:
            return os.path.samestat(os.lstat(self.path), file)
        except OSError:
            return False

    def remove(self, file: os.stat_result) -> None:
        """Remove the name, unless it has passed to another file."""
        if self.leads_to(file):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.path)
