"""An engine's prefill speed comes from its prefill steps alone, on a false clock."""

from types import SimpleNamespace

import pytest

from shmcache.integrations._common import speed


@pytest.mark.parametrize(
    ("steps", "tokens_per_second"),
    [
        pytest.param([(0, 2, 4096, 4096)], 2048, id="one prefill"),
        pytest.param([(0, 1, 256, 0), (1, 2, 100, 100), (2, 3, 600, 200)], 0, id="no real prefill"),
        pytest.param([(0, 2, 4096, 4096), (900, 902, 4096, 4096)], 2048, id="idle between"),
        pytest.param([(0, 8, 256, 0), (0, 10, 4096, 4096)], 2048, id="queued behind another"),
        pytest.param([(0, 60, 4096, 4096), (60, 62, 4096, 4096)], 2048, id="a slow first step"),
        pytest.param(
            [(0, 2, 4096, 4096), *((n, n + 1, 200, 200) for n in range(2, 99))],
            2048,
            id="many short steps",
        ),
        pytest.param(
            [(0, 60, 4096, 4096), *((n, n + 1, 512, 512) for n in range(60, 70))],
            512,
            id="a slow first step, and then only short ones",
        ),
        pytest.param(
            [(0, 2, 4096, 4096), *((4 * n, 4 * n + 4, 4096, 4096) for n in range(1, 3))],
            1024,
            id="it slows down",
        ),
    ],
)
def test_the_speed_that_steps_show(monkeypatch, steps, tokens_per_second):
    """Each step is its start, its end, its tokens, and those of them that are of prompts."""
    measured = speed.PrefillSpeed()
    for began, ended, *tokens in steps:
        monkeypatch.setattr(speed, "time", SimpleNamespace(monotonic=lambda now=ended: now))
        measured.step_ended(speed.Step(began, *tokens))
    assert measured.token_seconds == (tokens_per_second and 1 / tokens_per_second)
