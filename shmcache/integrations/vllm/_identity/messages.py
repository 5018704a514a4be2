"""What the scheduler and the workers tell each other about weights."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple


class AdapterQuestion(NamedTuple):
    """Asks which weights a LoRA adapter's number stands for. `serial` rises with each question."""

    serial: int
    number: int
    path: str
    #: Whether the request makes the workers read the path even if they hold the adapter.
    in_place: bool = False


class AdapterAnswer(NamedTuple):
    #: A digest of the weights, or "" if they could not be identified.
    content: str
    #: What shmcache 0.1 called them.
    released: str = ""
    #: Whether reading the path again would give the same weights for as long as it is unchanged.
    matches_path: bool = False
    #: Whether the path holds other files now, which an eviction would make the worker read.
    outdated: bool = False


@dataclass(frozen=True)
class Scope:
    """Where one request's KV lies, and the weights for which that holds."""

    namespace: str
    #: Goes into the request's keys. It is empty without an adapter.
    adapter: str = ""
    #: Whether shmcache 0.1 named the namespace, and so decided its keys.
    released: bool = False
    #: How many resets the engine had been through.
    resets: int = 0
    question: AdapterQuestion | None = None


class Scopes(NamedTuple):
    """Where a request may load from, the preferred one first, and where it saves to."""

    read: tuple[Scope, ...] = ()
    write: Scope | None = None


class LoadedWeights(NamedTuple):
    """One worker's weights: the model's, and then those of a drafter that has its own."""

    contents: tuple[str, ...] = ()
    copies: tuple[str, ...] = ()
    #: Why there are no `contents`. It completes "because".
    problem: str = ""


@dataclass
class IdentityHandshake:
    """What a worker knows at start-up, and the scheduler cannot see."""

    fields: dict[str, str]
    released_fields: dict[str, str]
    #: What shmcache 0.1 called the weights. It is empty if that version did not share their KV.
    released_weights: tuple[str, ...]
    released_could_serve: bool
    #: None while they are being hashed.
    weights: LoadedWeights | None
    variables: dict[str, str]
    #: Why no KV may be reused at all, or "".
    reuse_obstacle: str


@dataclass
class IdentityQuery:
    step: int = 0
    #: Whether every worker is to report this step, even with no news.
    wants_report: bool = False
    #: The number of the last reset after which the weights are to be checked.
    check_after_reset: int = 0
    adapters: list[AdapterQuestion] = field(default_factory=list)


@dataclass
class RankReport:
    step: int
    weights: LoadedWeights | None
    reloaded: bool
    #: The reset after which the weights were last checked, and their checksum if it has changed.
    checked: tuple[int, str]
    answers: dict[int, AdapterAnswer]
    #: By adapter number, the last question whose answer no longer holds.
    revoked: dict[int, int]


@dataclass
class IdentityReport:
    ranks: dict[int, RankReport]

    @staticmethod
    def merge(one: IdentityReport | None, other: IdentityReport | None) -> IdentityReport | None:
        return IdentityReport(one.ranks | other.ranks) if one and other else one or other
