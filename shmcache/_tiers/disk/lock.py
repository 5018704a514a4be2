"""The lock that gives the disk tier's directory to one daemon at a time."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import logging
import os
from pathlib import Path

log = logging.getLogger(__name__)


class DirectoryLock:
    """Locks both the directory and the file `lock` in it.

    NFS passes a lock on a file to its server, but keeps a lock on a directory to one node. The
    directory's lock holds even if the disk is too full for the file.
    """

    def __init__(self, path: Path) -> None:
        """Creates the directory. Raises `BlockingIOError` if it is another daemon's."""
        self._path = path
        self._held = contextlib.ExitStack()
        self._acquire()

    def close(self) -> None:
        self._held.close()

    def renew(self) -> None:
        """Creates and locks the directory again if it has been removed or replaced."""
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(self._path.stat(), os.fstat(self._directory)):
                return
        self._acquire()

    def sync(self) -> None:
        """Makes the directory's entries durable."""
        os.fsync(self._directory)

    def _acquire(self) -> None:
        self._path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.ExitStack() as held:
            directory = _open_locked(held, self._path, os.O_RDONLY | os.O_DIRECTORY)
            if not os.access(self._path, os.W_OK | os.X_OK):
                raise PermissionError(0, "it is not writable")
            try:
                _open_locked(held, self._path / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.ENOLCK):
                    raise
                log.warning(
                    "cannot lock %s/lock: %s. If other nodes see this directory, make sure that "
                    "none of them uses it.",
                    self._path,
                    error.strerror,
                )
            self.close()
            self._directory, self._held = directory, held.pop_all()


def _open_locked(held: contextlib.ExitStack, path: Path, flags: int) -> int:
    fd = os.open(path, flags, 0o600)
    held.callback(os.close, fd)
    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return fd
