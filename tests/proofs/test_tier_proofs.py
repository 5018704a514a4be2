"""The lock-free ring and queue between clients and the daemon: stepped, modelled and sanitized."""

import re

import pytest
from programs import HERE, SOURCES, attempt, build, run
from test_sanitizers import FIXED_ADDRESSES
from test_spin_models import faults_of, search

SCENARIOS = re.findall(
    r'^    \{"([a-z-]+)", \w+, \w+, \.key', (HERE / "tier_scenarios.c").read_text(), re.M
)
MODELS = ["tier_queue.pml", "tier_ring.pml"]


@pytest.mark.parametrize("mode", ["crashes", "stalls"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_tier_area_survives_a_death_or_a_stall_at_any_instruction(scenario, mode, tally):
    figures = run(build("tier_stepper", "release"), scenario, mode, needs="ptrace")
    assert figures["states"] > 1
    tally(f"tier {mode}", figures)


# The file, what is replaced and by what, and the run that must notice.
SABOTAGE = {
    "a take does not check its copy": (
        "requests.c",
        "atomic_compare_exchange_strong(&slot->word, &word, word_for(ticket, REQUEST_SERVING))",
        "atomic_exchange(&slot->word, word_for(ticket, REQUEST_SERVING))",
        "take",
        "stalls",
    ),
    "the sweep takes a slow client's slot": (
        "requests.c",
        "!client_is_alive(pool, seen >> 2)",
        "true",
        "ask",
        "stalls",
    ),
    "a dead client keeps its slot": (
        "requests.c",
        "!client_is_alive(pool, seen >> 2)",
        "false",
        "ask",
        "crashes",
    ),
    "an unfilled slot of the ring is read": (
        "commit_log.c",
        "word >> CYCLE_SHIFT != cycle_of(position)",
        "false",
        "commit",
        "stalls",
    ),
    "a clear is dropped unread": (
        "clears.c",
        "if (seen & READ)",
        "if (seen)",
        "clear-again",
        "stalls",
    ),
}


@pytest.mark.parametrize("sabotage", SABOTAGE)
def test_stepping_catches_a_tier_area_that_is_broken_on_purpose(sabotage, tmp_path):
    name, right, wrong, scenario, mode = SABOTAGE[sabotage]
    source = (SOURCES / "tier" / name).read_text()
    assert source.count(right) == 1
    (tmp_path / name).write_text(source.replace(right, wrong))
    done = attempt(build("tier_stepper", "plain", tmp_path / name), scenario, mode, needs="ptrace")
    assert done.returncode == 1
    assert re.search(rf"broken: .*\n  {scenario}, after \d+ instructions", done.stderr)


@pytest.mark.parametrize("model", MODELS)
def test_tier_model_holds_in_every_state(model, tmp_path, tally):
    output = search(tmp_path, model)
    assert "errors: 0" in output and "Search not completed" not in output, output
    states = int(float(re.search(r"(\S+) states, stored", output)[1]))
    assert states > 10_000
    tally(model, {"states": states, "broken variants": len(faults_of(model))})


@pytest.mark.parametrize(("model", "fault"), [(m, fault) for m in MODELS for fault in faults_of(m)])
def test_broken_variant_of_a_tier_model_fails(model, fault, tmp_path):
    assert "pan:1: assertion violated" in search(tmp_path, model, fault)


@pytest.mark.parametrize("flavour", ["asan", "tsan"])
def test_clients_and_daemon_as_threads_on_one_mapping(flavour, tally):
    figures = run(*FIXED_ADDRESSES, build("tier_threads", flavour), 2000)
    tally("sanitized tier threads", figures)
    assert min(figures.values()) > 10
