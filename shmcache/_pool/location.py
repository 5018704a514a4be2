"""Where a pool's file is, and opening and removing it."""

from __future__ import annotations

import errno
import grp
import os
import pwd
import shlex
import stat
import time
from dataclasses import dataclass, replace
from typing import Any

from shmcache._pool.ownership import HAS_SHM_OPEN, open_path, open_shared_memory
from shmcache.errors import PoolInvalid, PoolNotFound, ShmCacheError

#: A pool's name, or the path of its file. None stands for `$SHMCACHE_POOL`, or "default".
PoolArgument = str | os.PathLike[str] | None

_SHARED_MEMORY = "/dev/shm"


@dataclass(frozen=True)
class Location:
    """A pool as the user named it, and its file."""

    name: str
    path: str
    #: Whether root opens the file only to look after it, and so may do that for any owner.
    is_administered: bool = False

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

    def for_administration(self) -> Location:
        """This pool, for a command that takes no KV from it and puts none in."""
        return replace(self, is_administered=os.geteuid() == 0)

    @property
    def directory(self) -> str:
        return os.path.dirname(self.path)

    @property
    def new(self) -> Location:
        """Where a resize keeps the next pool until that gets this name."""
        return self._companion("new")

    @property
    def old(self) -> Location:
        """Where a resize keeps the last pool once that has lost this name."""
        return self._companion("old")

    def _companion(self, suffix: str) -> Location:
        path = os.path.join(self.directory, f".{os.path.basename(self.path)}.{suffix}")
        return replace(self, name=path, path=path)

    def has_companions(self) -> bool:
        return bool(self.new.look() or self.old.look())

    def remove_companions(self) -> None:
        for companion in (self.new, self.old):
            if file := companion.look():
                companion.remove(file)

    @property
    def flag(self) -> str:
        """The option that names this pool, fit to paste into a shell."""
        return f"--pool {shlex.quote(self.name)}"

    def open(self, *, create: bool = False, group: int | None = None) -> Any:
        """Open the file for reading and writing: `with location.open() as fd: os.fstat(fd[0])`.

        A file that this call creates is shared with `group`.
        """
        try:
            return self._open_trusted(create, group)
        except PoolInvalid:
            if (file := self.look()) is None or file.st_size:
                raise
        time.sleep(0.05)  # its creator may be just about to share it with the group
        return self._open_trusted(create, group)

    def _open_trusted(self, create: bool, group: int | None) -> Any:
        try:
            fd = self._open_or_create(group) if create else self._open(0)
        except (OSError, ValueError) as error:
            raise self._explain(error, create) from None
        if problem := self.objection(os.fstat(fd[0])):
            with fd:
                raise PoolInvalid(problem)
        return fd

    def _open_or_create(self, group: int | None) -> Any:
        # In a sticky folder the kernel may refuse O_CREAT on another user's file, even if shared.
        while True:
            try:
                return self._open(0)
            except FileNotFoundError:
                try:
                    fd = self._open(os.O_CREAT | os.O_EXCL)
                except FileExistsError:
                    if os.path.isdir(self.directory):
                        continue
                    # posix-ipc has one error for a name that exists and for a missing folder.
                    raise FileNotFoundError(self.directory) from None
            try:
                self.share(fd[0], group)
            except BaseException:
                with fd:
                    self.remove(os.fstat(fd[0]))
                raise
            return fd

    def _open(self, flags: int) -> Any:
        if HAS_SHM_OPEN and "/" not in self.name:
            return open_shared_memory(f"/shmcache.{self.name}", flags)
        return open_path(self.path, flags | os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)

    def _explain(self, error: Exception, create: bool) -> ShmCacheError:
        # In a container, root may lack the right to open another user's file.
        if (file := self.look()) and (problem := self.objection_of_engines(file)):
            return PoolInvalid(problem)
        if not isinstance(error, FileNotFoundError):
            # Some errors of posix-ipc have only a message, and no number.
            reason = getattr(error, "strerror", None) or error
            if getattr(error, "errno", None) not in (errno.EACCES, errno.EPERM, errno.EROFS):
                return PoolInvalid(f"cannot open {self.path}: {reason}.")
            return PoolInvalid(
                f"cannot open {self.path}: {reason}.\n"
                f"  {user_name(os.geteuid())} must be allowed to write it, on a writable mount. "
                "Under systemd's ProtectSystem, name its folder in ReadWritePaths."
            )
        if create:
            return PoolInvalid(
                f"cannot create {self.path}: there is no folder {self.directory}.\n"
                "  Mount a tmpfs there, or choose another pool."
            )
        return self.not_found()

    def look(self) -> os.stat_result | None:
        """Whatever has the pool's name."""
        try:
            return os.lstat(self.path)
        except OSError:
            return None

    def is_foreign_and_empty(self, file: os.stat_result) -> bool:
        """An empty file has no magic number, so only its name can show that it is ours."""
        return not file.st_size and not self.path.startswith(f"{_SHARED_MEMORY}/shmcache.")

    def objection(self, file: os.stat_result) -> str | None:
        """Why `file` must not be opened as this pool."""
        if self.is_administered and stat.S_ISREG(file.st_mode):
            return None
        return self.objection_of_engines(file)

    def objection_of_engines(self, file: os.stat_result) -> str | None:
        """Why `file` must not be trusted with KV. Whoever can write a pool decides what it holds.

        Root is no exception: it is the user that a planted file would harm most.
        """
        if stat.S_ISDIR(file.st_mode):
            example = os.path.join(self.path, "shmcache.default")
            return f"{self.path} is not a pool: it is a folder.\n  Name a file in it: {example}"
        if not stat.S_ISREG(file.st_mode):
            kind = "a symbolic link" if stat.S_ISLNK(file.st_mode) else "not a regular file"
            return f"{self.path} is not a pool: it is {kind}.\n  Remove it, or choose another pool."
        if file.st_uid == os.geteuid():
            return None
        owner, me = user_name(file.st_uid), user_name(os.geteuid())
        mode = stat.S_IMODE(file.st_mode)
        if mode & 0o067 != 0o060:
            return (
                f"{self.path} belongs to {owner}, not to {me}, and its mode {mode:04o} does not "
                "share it with one group.\n"
                "  Run as its owner, or start its daemon with --group and join that group.\n"
                "  If you do not know the file, remove it or choose another pool."
            )
        if file.st_gid not in (os.getegid(), *os.getgroups()):
            return (
                f"{self.path} belongs to {owner} and is shared with the group "
                f"{group_name(file.st_gid)}, which {me} is not in.\n"
                f"  Join it: usermod -aG, docker run --group-add {file.st_gid}, or Kubernetes' "
                "supplementalGroups.\n"
                "  If you do not know the file, remove it or choose another pool."
            )
        return None

    def share(self, fd: int, group: int | None) -> None:
        """Give the file mode 0660 and `group`, or with none, mode 0600."""
        file = os.fstat(fd)
        if file.st_uid != os.geteuid():
            if group not in (None, file.st_gid):
                raise PoolInvalid(
                    f"{self.path} is shared with the group {group_name(file.st_gid)}, and only "
                    f"its owner, {user_name(file.st_uid)}, can change that."
                )
            return
        if group is not None and group != file.st_gid:
            try:
                os.fchown(fd, -1, group)
            except OSError as error:
                raise PoolInvalid(
                    f"cannot share {self.path} with the group {group_name(group)}: "
                    f"{error.strerror}.\n  {user_name(os.geteuid())} must be in that group."
                ) from None
        os.fchmod(fd, 0o600 if group is None else 0o660)

    def not_found(self) -> PoolNotFound:
        return PoolNotFound(
            f"there is no pool '{self.name}' ({self.path}).\n"
            f"  Start one: shmcache daemon {self.flag} --size 8GiB"
        )

    def leads_to(self, file: os.stat_result) -> bool:
        found = self.look()
        return found is not None and os.path.samestat(found, file)

    def remove(self, file: os.stat_result) -> None:
        """Remove the name, unless it has passed to another file."""
        if self.leads_to(file):
            try:
                os.unlink(self.path)
            except FileNotFoundError:
                return
            except OSError as error:
                raise PoolInvalid(
                    f"cannot remove {self.path}: {error.strerror}.\n"
                    f"  Only its owner, {user_name(file.st_uid)}, or root can, and only where its "
                    f"whole folder is mounted: sudo shmcache destroy {self.flag}"
                ) from None


def user_name(uid: int) -> str:
    try:
        return f"user {pwd.getpwuid(uid).pw_name}"
    except KeyError:  # as in most containers
        return f"user {uid}"


def group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)
