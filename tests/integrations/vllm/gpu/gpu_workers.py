"""What the tests of vLLM's GPU worker share: an oracle, and a way to keep saves in flight."""

import threading

import stand_in
import torch
from engines import CHUNK, Result, assert_same_output, core_of, finish_saves, greedy, result_of
from tiny_models import new_prompt
from transformers import AutoModelForCausalLM

from shmcache._transfer.device import DeviceTransfer

NEW_TOKENS = 2  # Triton's interpreter takes most of a second for each step.
LENGTH = CHUNK + 5
SMALL = {"max_model_len": 256, "max_num_batched_tokens": 256}


class Oracle:
    """Greedy results from transformers on the CPU."""

    def __init__(self, folder):
        self._model = AutoModelForCausalLM.from_pretrained(folder)

    def __call__(self, prompt):
        result = Result([], [], 0)
        for _ in range(NEW_TOKENS):
            logits = self._model(torch.tensor([prompt + result.tokens])).logits
            best = logits[0, -1].log_softmax(0).max(0)
            result.tokens.append(best.indices.item())
            result.logprobs.append(best.values.item())
        return [result]


def control(llm, name, *args, **kwargs):
    return getattr(stand_in, name)(*args, **kwargs)


def runner_of(llm):
    return core_of(llm).model_executor.driver_worker.model_runner


def storages(llm):
    return len({layer.untyped_storage().data_ptr() for layer in runner_of(llm).kv_caches})


def check(engine, oracle, tokens):
    """The engine answers as the oracle does. Returns how many tokens it took from the pool."""
    engine.forget()
    results = engine.generate([tokens], NEW_TOKENS)
    assert_same_output(results, oracle(tokens))
    return results[0].cached


def check_round_trip(engine, oracle):
    tokens = new_prompt(LENGTH)
    assert [check(engine, oracle, tokens) for _ in range(2)] == [0, CHUNK]


def beside_a_stalled_save(llm, tokens, action):
    """Serve a prompt, and call `action(llm, resume)` while its save has yet to read the KV."""
    stalled, resume, move = threading.Event(), threading.Event(), DeviceTransfer._move

    def stall(*args, save):
        if save:
            stalled.set()
            resume.wait()
        move(*args, save=save)

    DeviceTransfer._move = stall
    try:
        (output,) = llm.generate([{"prompt_token_ids": tokens}], greedy(NEW_TOKENS), use_tqdm=False)
        while not stalled.wait(0.05):
            assert core_of(llm).scheduler.has_requests(), "no save was planned"
            llm.llm_engine.step()
        action(llm, resume)
    finally:
        DeviceTransfer._move = move
        resume.set()
    finish_saves(llm)
    return [result_of(output)]


def sleep_and_wake(llm, resume):
    """The save resumes in mid-sleep, and would fault the device if the KV were gone by then."""
    (timer := threading.Timer(0.5, resume.set)).start()
    llm.sleep()
    timer.join()
    torch.cuda.synchronize()
    llm.wake_up()


def check_interruption(engine, oracle, action):
    """The save may be kept or dropped, but what hits is right, and the cache works afterwards."""
    tokens = new_prompt(LENGTH)
    assert_same_output(engine.call(beside_a_stalled_save, tokens, action), oracle(tokens))
    assert check(engine, oracle, tokens) in (0, CHUNK)
    assert check(engine, oracle, tokens) == CHUNK
