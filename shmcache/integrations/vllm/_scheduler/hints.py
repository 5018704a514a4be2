"""The actions `cpu.retain`, `cpu.release` and `cpu.invalidate` in a request's `kv_hints`.

They have the meanings and the limits that vLLM 0.36 gives them, on every version. Any client can
send them, so a bad one is logged and ignored.
"""

from __future__ import annotations

import logging
import math
import reprlib
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.request import Request

_PROTOCOL, _MAJOR_VERSION = "0.1", "1"
_RETAIN, _RELEASE, _INVALIDATE = "cpu.retain", "cpu.release", "cpu.invalidate"
_DEFAULT_SECONDS, _MOST_SECONDS = 300, 3600
_LONGEST_ID = 256

logger = logging.getLogger(f"vllm.{__name__}")


@dataclass
class Hints:
    """A *lease* is a client's name for the retention of one or more requests' prefixes."""

    #: The envelope's id. The samples of one request all carry the same envelope.
    message: object = None
    #: The leases that are to cover the request once it ends, each with its seconds.
    retains: dict[str, float] = field(default_factory=dict)
    #: The leases that end now, and those that also lose their chunks.
    releases: list[str] = field(default_factory=list)
    invalidations: list[str] = field(default_factory=list)
    #: Whether nothing that the request itself would store is to be kept.
    invalidates_request: bool = False

    @classmethod
    def of(cls, request: Request) -> Hints | None:
        if (envelope := request.kv_hints) is None:
            return None
        hints, seen, problems = cls(), set[object](), []
        try:
            hints.message = envelope.message_id
            for action in envelope.actions:
                try:
                    if action.action_type.startswith("cpu."):  # The others are not for a cache.
                        _check(envelope.protocol_version, action, seen)
                        hints._take(action.action_type, action.payload, request.session_id)
                except ValueError as error:
                    problems.append(f"{reprlib.repr(action.action_type)}: {error}")
        except (AttributeError, TypeError):  # Only a caller in the engine's process can do this.
            problems.append("it is no envelope of actions")
        if problems:
            logger.warning(
                "shmcache: ignoring %d of the kv_hints of request %s, such as %s",
                *(len(problems), request.request_id, problems[0]),
            )
        return hints

    def _take(self, kind: str, payload: dict[str, Any], session: str | None) -> None:
        if kind == _INVALIDATE and "scope" in payload:
            if payload["scope"] != "request" or "lease_id" in payload:
                raise ValueError('its scope must be "request", with no lease_id')
            self.invalidates_request = True
            return
        if (lease := payload.get("lease_id")) is None and kind != _INVALIDATE:
            lease = session
        if not isinstance(lease, str) or not 1 <= len(lease) <= _LONGEST_ID:
            raise ValueError(f"it needs a lease_id of 1 to {_LONGEST_ID} characters")
        if kind == _RETAIN:
            self.retains[lease] = max(self.retains.get(lease, 0), _seconds(payload.get("ttl_s")))
        else:
            self.retains.pop(lease, None)
            (self.releases if kind == _RELEASE else self.invalidations).append(lease)


def _check(protocol: str, action: Any, seen: set[object]) -> None:
    if protocol != _PROTOCOL:
        raise ValueError(f"the protocol_version must be {_PROTOCOL}")
    if action.action_type not in (_RETAIN, _RELEASE, _INVALIDATE):
        raise ValueError("there is no such action")
    if action.action_version.partition(".")[0] != _MAJOR_VERSION:
        raise ValueError(f"its action_version must be {_MAJOR_VERSION}.x")
    if action.action_id in seen:
        raise ValueError("an earlier action has its action_id")
    seen.add(action.action_id)


def _seconds(value: Any) -> float:
    if value is None:
        return _DEFAULT_SECONDS
    if type(value) is bool or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError("its ttl_s must be a number above 0")
    return float(min(value, _MOST_SECONDS))
