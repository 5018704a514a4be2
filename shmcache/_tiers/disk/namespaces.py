"""Shows the disk's namespaces in the pool, where `stats` and `clear` find them after a reboot too.

An engine's namespace is named by a digest, so each drive also keeps the names of the models. Quotas
and clears that go by a model then apply before any engine has described the namespace again.
"""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from shmcache._pool.tier.area import TierArea
from shmcache._pool.tier.disk_figures import MAX_NAMESPACES, DiskFigures
from shmcache._pool.tier.requests import scope_of
from shmcache._tiers.disk import survey
from shmcache._tiers.disk.drive import Drive
from shmcache._tiers.disk.record_file import BLOCK
from shmcache.errors import PoolBusy

# The pause after a count is this many times its cost, so counts take 0.5% of a core at most.
_PAUSE_RATIO = 200
_FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK  # The second keeps a pipe from blocking the open.


class DiskNamespaces:
    """One thread makes all the calls.

    Attributes:
        shown: The names of the namespaces that have records and a slot in the pool, by scope.
        counted: Set once the first count is shown.
    """

    def __init__(self, area: TierArea, figures: DiskFigures, drives: Sequence[Drive]) -> None:
        self.shown: dict[int, str] = {}
        self.counted = threading.Event()
        self._area, self._figures, self._drives = area, figures, drives
        self._names: dict[int, str] = {}
        self._models: dict[str, str] = {}  # By scope, in hexadecimal.
        self._saved: dict[Drive, bytes] = {}
        self._changes: list[int] = []
        self._next_count = 0.0
        figures.hide(None)  # The last daemon may have had other drives.

    def refresh(self) -> None:
        """Counts the records, if they have changed and the last count is long enough ago."""
        changes = [drive.store.changes for drive in self._drives]
        is_due = changes != self._changes and time.monotonic() >= self._next_count
        if not (is_due and survey.is_listed(self._drives)):
            return
        began = time.thread_time()
        if not self.counted.is_set():
            self._load_models()
        with contextlib.suppress(PoolBusy):  # The count then stays due.
            self._show(survey.holdings(self._drives))
            self.counted.set()
            self.save_models()
            self._changes = changes
        self._next_count = time.monotonic() + _PAUSE_RATIO * (time.thread_time() - began)

    def _show(self, holdings: dict[int, survey.Holding]) -> None:
        largest = sorted(holdings, key=lambda scope: -holdings[scope].nbytes)[:MAX_NAMESPACES]
        names = {scope: self._name_of(scope, holdings[scope]) for scope in largest}
        self._names = {scope: name for scope, name in names.items() if name}
        for scope in self.shown.keys() - self._names.keys():
            self._figures.hide(self.shown[scope])
        shown = {}
        for scope, name in self._names.items():
            holding, model = holdings[scope], self._models.get(f"{scope:x}")
            if self._figures.show(name, model, holding.chunks, holding.nbytes):
                shown[scope] = name
        self.shown = shown

    def _name_of(self, scope: int, holding: survey.Holding) -> str | None:
        if name := self._names.get(scope) or self._area.namespace_of(scope):
            return name
        found = filter(None, (survey.identify(self._drives, it.name) for it in holding.samples))
        return next((header.keyspace.namespace for _, header in found), None)

    # The file of models. It is only a hint, so no failure here is an error of the tier.

    def _load_models(self) -> None:
        for drive in self._drives:
            self._saved[drive] = b"{}"
            with contextlib.suppress(OSError, ValueError, RecursionError):
                self._saved[drive] = drive.call(partial(_read, drive.folder.models))
                if isinstance(models := json.loads(self._saved[drive]), dict):
                    self._models.update((scope, str(name)) for scope, name in models.items())

    def save_models(self) -> None:
        """The file takes one block, so the namespaces that have most on the disk go first."""
        if not self.counted.is_set():
            return
        described = {f"{scope_of(name):x}": it for name, it in self._figures.models().items()}
        known, room = self._models | described, BLOCK
        self._models = {}
        for scope in dict.fromkeys([*(f"{scope:x}" for scope in self._names), *described]):
            if scope in known and (nbytes := len(json.dumps({scope: known[scope]}))) <= room:
                self._models[scope] = known[scope]
                room -= nbytes
        text = json.dumps(self._models, sort_keys=True).encode()
        for drive in self._drives:
            if self._saved[drive] != text:
                with contextlib.suppress(OSError):
                    drive.call(partial(_write, drive.folder.models, text))
                    self._saved[drive] = text


def _read(path: Path) -> bytes:
    with open(os.open(path, os.O_RDONLY | _FLAGS), "rb") as file:
        return file.read(BLOCK)


def _write(path: Path, text: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | _FLAGS, 0o600), "wb") as file:
        file.write(text)
