"""A death or a stall at every instruction of every operation. stepper.c says how."""

import os
import re

import pytest
from programs import HERE, assert_sabotage_is_caught, build, run

SCENARIOS = re.findall(r'^    \{"([a-z-]+)",', (HERE / "scenarios.c").read_text(), re.MULTILINE)
STALLS = "all-stalls" if os.environ.get("PROOFS_ALL_STALLS") else "stalls"


def step(scenario, mode):
    figures = run(build("stepper", "release"), scenario, mode, needs="ptrace", seconds=3600)
    assert figures["states"] > 3
    assert (figures["recovery_states"] > 0) == (scenario == "evict")
    return figures


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_pool_recovers_from_a_death_at_any_instruction(scenario, tally):
    tally("crash points", step(scenario, "crashes"))


# The policy's learning touches nothing that a rival can, and is longer than all the rest.
@pytest.mark.parametrize("scenario", [name for name in SCENARIOS if name != "learn"])
def test_rivals_are_safe_from_a_stall_at_any_instruction(scenario, tally):
    tally("stall points", step(scenario, STALLS))


@pytest.mark.parametrize("scenario", ["store-prefix", "grow-slab", "adopt", "sweep", "pin-leaked"])
def test_assertions_hold_through_a_death_at_any_instruction(scenario):
    assert run(build("stepper", "debug"), scenario, "crashes", needs="ptrace")["states"] > 3


# The file, what is replaced and by what, and the run that must notice.
SABOTAGE = {
    "no redo": ("sync/lock.c", "journal_replay(client->pool);", "", "store", "crashes"),
    "a removal is not finished": (
        "sync/lock.c",
        "chunk_finish_removal(client->pool);",
        "",
        "delete",
        "crashes",
    ),
    "the lock is taken from the slow": (
        "sync/lock.c",
        "!client_is_alive(client->pool, holder)",
        "true",
        "delete",
        "stalls",
    ),
    "a release ignores the generation": (
        "table/entry.c",
        "if (generation_of(seen) != generation_of(pinned_word))",
        "if (false)",
        "get",
        "stalls",
    ),
    "a short pin shortens a rival's": (
        "table/entry.c",
        "is_running(pool, seen, until - 1) ? seen + 1 : until",
        "MAX(seen, until)",
        "short-pin",
        "stalls",
    ),
    "a timeout frees a writer's bytes": (
        "table/entry.c",
        "client_is_gone(pool, LOAD(e->owner), now)",
        "!is_running(pool, LOAD(e->deadline), now)",
        "store",
        "stalls",
    ),
    "a dead writer's chunk is published": (
        "api/reservation.c",
        "entry_move(e, found.word, WRITING, ABANDONED)",
        "entry_move(e, found.word, WRITING, LIVE)",
        "store",
        "crashes",
    ),
    "a move keeps the generation": (
        "alloc/relocate.c",
        "atomic_store(&e->word, word + ONE_MOVE)",
        "atomic_store(&e->word, word)",
        "get-moving",
        "stalls",
    ),
    "a removal leaves its bytes unmarked": (
        "table/chunk.c",
        "dirt_mark(pool, LOAD(e->page), pages_of(e));",
        "",
        "erase",
        "crashes",
    ),
    "a region is given up before it is zeroed": (
        "api/erase.c",
        "walk_slice(pool, &w, zero);",
        "region_remove(&state->owed, region); walk_slice(pool, &w, zero);",
        "erase",
        "crashes",
    ),
    "a delete misses a chunk that is being moved": (
        "api/store.c",
        "!has_lock && may_be_moving(client->pool, &key)",
        "false",
        "move",
        "stalls",
    ),
    "a joiner does not look again": (
        "api/namespace.c",
        "atomic_load(&ns->state) != NAMESPACE_NAMED || !has_name(ns, name)",
        "!name",
        "attach-contested",
        "stalls",
    ),
}


@pytest.mark.parametrize("sabotage", SABOTAGE)
def test_stepping_catches_a_pool_that_is_broken_on_purpose(sabotage, tmp_path):
    assert_sabotage_is_caught("stepper", tmp_path, *SABOTAGE[sabotage])
