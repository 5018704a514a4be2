"""Spin searches every interleaving of four small models, and of their broken variants."""

import re

import pytest
from programs import HERE, call, need

# Each model, and a number of states that its search must exceed if it is not cut short.
MODELS = {
    "pins.pml": 100_000,
    "lock.pml": 100_000,
    "tier_queue.pml": 10_000,
    "tier_ring.pml": 10_000,
}


def faults_of(model):
    """Every name that the model tests for and does not define."""
    text = (HERE / model).read_text()
    return sorted(set(re.findall(r"(?:^#ifn?def |defined\()(\w+)", text, re.MULTILINE)))


def search(folder, model, fault=None):
    need("spin")
    call("spin", *([f"-D{fault}"] if fault else []), "-a", HERE / model, cwd=folder)
    effort = "-O0" if fault else "-O2"
    call("gcc", effort, "-w", "-DSAFETY", "-DMEMLIM=2048", "pan.c", "-o", "pan", cwd=folder)
    output = call(folder / "pan", "-m100000", "-w24", "-n", cwd=folder)
    assert not re.search("max search depth too small|out of memory|MEMLIM bound", output), output
    return output


@pytest.mark.parametrize("model", MODELS)
def test_model_holds_in_every_state(model, tmp_path, tally):
    output = search(tmp_path, model)
    assert "errors: 0" in output and "Search not completed" not in output, output
    states = int(float(re.search(r"(\S+) states, stored", output)[1]))
    assert states > MODELS[model]
    tally(model, {"states": states, "broken variants": len(faults_of(model))})


@pytest.mark.parametrize(
    ("model", "fault"), [(model, fault) for model in MODELS for fault in faults_of(model)]
)
def test_broken_variant_fails(model, fault, tmp_path):
    expected = "invalid end state" if fault == "NO_TAKEOVER" else "assertion violated"
    assert f"pan:1: {expected}" in search(tmp_path, model, fault)
