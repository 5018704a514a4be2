"""Tells whose pages SGLang is saving, which it does not say to a backend or a linker.

A request's salt is noted as its KV enters the radix tree. A node of the tree knows the salt under
which it is filed, which for a request with media is one that SGLang has derived. A save of a node
runs later, on another thread, so its owner is noted under the hash of each page. So is that of a
decode instance's offload, which saves a request's pages without the tree.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from shmcache._client.engine import Owner, tenant_of
from shmcache.integrations._common.connection import logger
from shmcache.integrations._common.tenants import Owners
from shmcache.integrations.sglang import _internals

_by_salt, _by_page = Owners(), Owners(1 << 17)
_owner_of_save: Owner | None = None
_has_failed = False

#: Gives the pool's mark of purges. The backend that was made last sets it.
purges: Callable[[], int | None] = lambda: None  # noqa: E731


def install() -> None:
    _internals.wrap("Scheduler", "_add_request_to_queue", _arrive)
    _internals.wrap("Tree", "checkpoint_into_tree", _insert)
    _internals.wrap("Tree", "write_backup_storage", _save_node)
    _internals.wrap("Buffer", "finish_backup_ack", _save_from_buffer)
    _internals.wrap("DecodeOffload", "_trigger_backup", _save_from_decode)
    _internals.wrap("Controller", "write_storage", _queue_save)
    _internals.wrap("PlainController", "write_storage", _queue_save)


def of_page(page_hash: str) -> Owner | None:
    """None means that it is not known, so that the page must not be stored."""
    if _has_failed:
        return None
    return _by_page.get(page_hash) if _by_page else Owner()


def of_node(tree: Any, node: Any) -> Owner | None:
    """The same for a node of the radix tree."""
    with _guarded():
        return None if _has_failed else _of_salt(_internals.salt_of_node(tree, node))
    return None


def _of_salt(salt: str | None) -> Owner:
    """If the salt's last request is forgotten, any purge of its tenant may have come later."""
    return _by_salt.get(salt) or Owner(tenant_of(salt), 0 if salt else None)


def _of_request(req: Any) -> Owner:
    return Owner(tenant_of(_internals.salts_of(req)[0]), getattr(req, "shmcache_purges", None))


@contextlib.contextmanager
def _guarded() -> Iterator[None]:
    global _has_failed
    try:
        yield
    except Exception as error:  # KV that no purge could find must not be stored.
        if not _has_failed:
            logger.warning("shmcache: saves stop, since their tenants cannot be told (%r)", error)
        _has_failed = True


def _arrive(add: Callable[..., Any], scheduler: Any, req: Any, *rest: Any, **named: Any) -> Any:
    with _guarded():
        if _internals.salts_of(req)[0] and not hasattr(req, "shmcache_purges"):
            req.shmcache_purges = purges()
    return add(scheduler, req, *rest, **named)


def _insert(insert: Callable[..., Any], tree: Any, req: Any, *rest: Any, **named: Any) -> Any:
    with _guarded():
        if filed := _internals.salts_of(req)[1]:
            _by_salt.note([filed], _of_request(req))
    return insert(tree, req, *rest, **named)


def _saving(
    find: Callable[..., Owner | None], save: Callable[..., Any], *arguments: Any, **named: Any
) -> Any:
    global _owner_of_save
    with _guarded():
        _owner_of_save = find(*arguments, *named.values())
    try:
        return save(*arguments, **named)
    finally:
        _owner_of_save = None


_save_node = functools.partial(_saving, of_node)
_save_from_buffer = functools.partial(_saving, lambda *it: _of_salt(_internals.salt_in_buffer(*it)))
_save_from_decode = functools.partial(_saving, lambda _, req, *rest: _of_request(req))


def _queue_save(write: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    with _guarded():
        # A server that has never seen a tenant need not note anything.
        if _owner_of_save and (_owner_of_save.tenant or _by_page):
            _by_page.note(_internals.saved_hashes(*arguments, **named), _owner_of_save)
    return write(*arguments, **named)
