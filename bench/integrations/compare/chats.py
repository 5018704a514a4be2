"""Seeded multi-turn chat.

A fixed number of chats are open, and a random one of them speaks next. All begin with the same
system prompt. A turn's prompt is the last one plus new tokens, which stand for the last answer and
the next message. When a chat ends, a new one takes its seat.
"""

from __future__ import annotations

import random
from dataclasses import dataclass

from tiny_models import VOCABULARY

OPEN_CHATS = 24
SYSTEM_PROMPT_TOKENS = 300
TURNS = 3, 9
TURN_TOKENS = 150, 400
#: The first requests fill the caches, and are not counted.
WARM_UP = 3 * OPEN_CHATS


@dataclass(frozen=True)
class Turn:
    seat: int
    prompt: list[int]


@dataclass(frozen=True)
class Traffic:
    turns: list[Turn]
    #: The next turn of each chat that is under way at the end of `turns`.
    after_restart: list[Turn]


class Chat:
    def __init__(self, rng: random.Random, seat: int, system_prompt: list[int]) -> None:
        self._rng, self._seat, self._prompt = rng, seat, system_prompt
        self.length, self.spoken = rng.randint(*TURNS), 0

    def speak(self) -> Turn:
        self._prompt = self._prompt + _tokens(self._rng, self._rng.randint(*TURN_TOKENS))
        self.spoken += 1
        return Turn(self._seat, self._prompt)


def _tokens(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(VOCABULARY), k=count)


def generate(requests: int, seed: int) -> Traffic:
    """The warm-up, and then `requests` turns."""
    rng = random.Random(seed)
    system_prompt = _tokens(rng, SYSTEM_PROMPT_TOKENS)
    chats = [Chat(rng, seat, system_prompt) for seat in range(OPEN_CHATS)]
    turns = []
    for seat in rng.choices(range(OPEN_CHATS), k=WARM_UP + requests):
        turns.append(chats[seat].speak())
        if chats[seat].spoken == chats[seat].length:
            chats[seat] = Chat(rng, seat, system_prompt)
    return Traffic(turns, [chat.speak() for chat in chats if chat.spoken])
