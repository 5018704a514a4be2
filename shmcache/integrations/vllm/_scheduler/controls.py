"""What a request asks for in `kv_transfer_params`, and in its hints.

Any client can write there, so a bad value is logged and ignored.
"""

from __future__ import annotations

import logging
import math
import reprlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm.v1.request import Request

from shmcache._client.engine import FINISH_REASONS, MAX_RETENTION
from shmcache.integrations.vllm._scheduler.hints import Hints

#: The key under which a prefill engine tells a decode engine what it has saved.
HAND_OVER_KEY = "shmcache"

_TIERS = {"disk": ("STORAGE", "LOCAL"), "remote": ("STORAGE", "REMOTE")}
_FILTER_VALUES = {"medium": ("CPU", "STORAGE"), "locality": ("LOCAL", "REMOTE")}

logger = logging.getLogger(f"vllm.{__name__}")


class HandOver(NamedTuple):
    pool: str  # The pool's id is text, since a proxy's JSON may round so large a number.
    namespace: str
    chunks: int
    #: Where its tail ends, or 0 if it has none.
    tokens: int


@dataclass
class RequestControls:
    max_offload_tokens: int = sys.maxsize
    max_load_tokens: int = sys.maxsize
    #: The lower tiers that may be read.
    kv_load_tiers: tuple[str, ...] = tuple(_TIERS)
    #: Whether a decode engine will take over the request.
    do_remote_decode: bool = False
    #: What the prefill engine has saved, or is saving, for this request.
    hand_over: HandOver | None = None
    #: How the client expects the turn to end.
    finish_reason: str | None = None
    #: For how long its prefix is to be among the last to be evicted. See also `is_last_turn`.
    retain_seconds: float | None = None
    hints: Hints | None = None

    @property
    def is_last_turn(self) -> bool:
        """Whether its conversation is over. For a prefill engine it is not yet."""
        return self.retain_seconds == 0 and not self.do_remote_decode

    @property
    def wants_saves(self) -> bool:
        is_invalidated = self.hints and self.hints.invalidates_request and not self.do_remote_decode
        return self.max_offload_tokens > 0 and not self.is_last_turn and not is_invalidated

    @property
    def wants_retention(self) -> bool:
        return bool(self.retain_seconds or (self.hints and self.hints.retains))

    @classmethod
    def of(cls, request: Request) -> RequestControls:
        controls, params = cls(hints=Hints.of(request)), request.kv_transfer_params
        for key, parse in _PARSERS.items() if isinstance(params, dict) else ():
            if (value := params.get(key)) is None:
                continue
            try:
                setattr(controls, "hand_over" if key == HAND_OVER_KEY else key, parse(value))
            except ValueError as error:
                logger.warning(
                    "shmcache: ignoring %s=%s in the kv_transfer_params of request %s: %s",
                    *(key, reprlib.repr(value), request.request_id, error),
                )
        return controls


def _count(value: object) -> int:
    if type(value) is not int or value < 0:
        raise ValueError("it must be a whole number of 0 or more")
    return value


def _seconds(value: Any) -> float:
    if type(value) not in (int, float) or not 0 <= value < math.inf:
        raise ValueError("it must be a number of 0 or more")
    return float(min(value, MAX_RETENTION))


def _switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("it must be true or false")
    return value


def _finish_reason(value: object) -> str:
    if not isinstance(value, str) or value not in FINISH_REASONS:
        raise ValueError(f"it must be one of {', '.join(FINISH_REASONS)}")
    return value


def _hand_over(value: object) -> HandOver:
    given = {"tokens": 0} | value if isinstance(value, dict) else {}
    fields = [given.get(name) for name in HandOver._fields]
    if [type(field) for field in fields] != [str, str, int, int]:
        raise ValueError("it must be what the prefill engine returned")
    return HandOver._make(fields)


def _tiers(value: object) -> tuple[str, ...]:
    """Each entry allows the tiers that have its medium and its locality, if it gives them."""
    if not isinstance(value, list) or not all(isinstance(entry, dict) for entry in value):
        raise ValueError("it must be a list of objects with a medium or a locality")
    filters = [[_filter_value(entry, name) for name in _FILTER_VALUES] for entry in value]
    return tuple(
        tier
        for tier, (medium, locality) in _TIERS.items()
        if any(kind in (None, medium) and place in (None, locality) for kind, place in filters)
    )


def _filter_value(entry: dict[Any, Any], name: str) -> str | None:
    if (value := entry.get(name)) is None:
        return None
    if not isinstance(value, str) or value.upper() not in _FILTER_VALUES[name]:
        raise ValueError(f"a {name} must be {' or '.join(_FILTER_VALUES[name])}")
    return value.upper()


_PARSERS: dict[str, Callable[[object], object]] = {
    "max_offload_tokens": _count,
    "max_load_tokens": _count,
    "kv_load_tiers": _tiers,
    "do_remote_decode": _switch,
    "finish_reason": _finish_reason,
    "retain_seconds": _seconds,
    HAND_OVER_KEY: _hand_over,
}
