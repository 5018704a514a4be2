"""The lock-free ring and queue between clients and the daemon, stepped and sanitized.

Their Spin models are searched with the others, in test_spin_models.py.
"""

import re

import pytest
from programs import HERE, assert_sabotage_is_caught, build, run
from test_sanitizers import FIXED_ADDRESSES

SCENARIOS = re.findall(
    r'^    \{"([a-z-]+)", \w+, \w+, \.key', (HERE / "tier_scenarios.c").read_text(), re.M
)


@pytest.mark.parametrize("mode", ["crashes", "stalls"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_tier_area_survives_a_death_or_a_stall_at_any_instruction(scenario, mode, tally):
    figures = run(build("tier_stepper", "release"), scenario, mode, needs="ptrace")
    assert figures["states"] > 1
    tally(f"tier {mode}", figures)


# The file, what is replaced and by what, and the run that must notice.
SABOTAGE = {
    "a take does not check its copy": (
        "tier/requests.c",
        "atomic_compare_exchange_strong(&slot->word, &word, word_for(ticket, REQUEST_SERVING))",
        "atomic_exchange(&slot->word, word_for(ticket, REQUEST_SERVING))",
        "take",
        "stalls",
    ),
    "the sweep takes a slow client's slot": (
        "tier/requests.c",
        "!client_is_alive(pool, seen >> 2)",
        "true",
        "ask",
        "stalls",
    ),
    "a dead client keeps its slot": (
        "tier/requests.c",
        "!client_is_alive(pool, seen >> 2)",
        "false",
        "ask",
        "crashes",
    ),
    "an unfilled slot of the ring is read": (
        "tier/commit_log.c",
        "word >> CYCLE_SHIFT != cycle_of(position)",
        "false",
        "commit",
        "stalls",
    ),
    "a clear is dropped unread": (
        "tier/clears.c",
        "if (seen & READ)",
        "if (seen)",
        "clear-again",
        "stalls",
    ),
}


@pytest.mark.parametrize("sabotage", SABOTAGE)
def test_stepping_catches_a_tier_area_that_is_broken_on_purpose(sabotage, tmp_path):
    assert_sabotage_is_caught("tier_stepper", tmp_path, *SABOTAGE[sabotage])


@pytest.mark.parametrize("flavour", ["asan", "tsan"])
def test_clients_and_daemon_as_threads_on_one_mapping(flavour, tally):
    figures = run(*FIXED_ADDRESSES, build("tier_threads", flavour), 2000)
    tally("sanitized tier threads", figures)
    assert min(figures.values()) > 10
