"""Two processes share the KV of a long prompt through one pool. No GPU is needed.

    python examples/demo.py [--model NAME] [--tokens N]

It starts a daemon. One process prefills the prompt and saves its KV; then another loads it.
"""

from __future__ import annotations

import argparse
import importlib.util
import inspect
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

SHMCACHE = [sys.executable, "-m", "shmcache"]
NEW_TOKENS = 16


@dataclass
class Answer:
    pid: int
    prompt_tokens: int
    reused_tokens: int
    seconds_to_first_token: float
    tokens: list[int]
    text: str


class Stopwatch:
    """A transformers streamer, which is given the prompt and then each new token."""

    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.times: list[float] = []

    def put(self, _tokens: object) -> None:
        self.times.append(time.perf_counter() - self.start)

    def end(self) -> None:
        pass


def answer(model_name: str, pool: str, prompt_tokens: int) -> Answer:
    """Load the model and continue the prompt, reusing whatever the pool holds."""
    import torch
    import transformers

    from shmcache.integrations.transformers import PromptCache

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    # In float32 a cached run picks the same tokens; in bfloat16 rounding can tip a close choice.
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)

    log = "".join(
        f"On day {day} the lighthouse keeper counted {day * 7 % 23 + 2} ships.\n"
        for day in range(1, prompt_tokens)
    )
    input_ids = tokenizer(log, return_tensors="pt").input_ids[:, :prompt_tokens]

    # The releases of transformers that run on Python 3.10 have the older name.
    keyword = (
        "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    )

    with PromptCache(model, pool) as prompts:
        stopwatch = Stopwatch()
        past = prompts.load(input_ids)
        reused = past.get_seq_length()
        output = model.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            streamer=stopwatch,
            **{keyword: past},
        )
        prompts.save(input_ids, past)

    new = output[0, prompt_tokens:].tolist()
    text = tokenizer.decode(new)
    return Answer(os.getpid(), input_ids.shape[1], reused, stopwatch.times[1], new, text)


def answer_in_new_process(title: str, model_name: str, pool: str, prompt_tokens: int) -> Answer:
    print(f"\n{title}", flush=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        result = process.submit(answer, model_name, pool, prompt_tokens).result()
    print(f"  process {result.pid} reused {result.reused_tokens} of {result.prompt_tokens} tokens")
    print(f"  time to first token: {result.seconds_to_first_token:.2f} s")
    print(f"  output: {result.text!r}", flush=True)
    return result


@contextmanager
def daemon(pool: str, size: str) -> Iterator[None]:
    """Run a daemon that removes its pool when it ends."""
    command = [*SHMCACHE, "daemon", "--pool", pool, "--size", size, "--rm"]
    command += ["--log-level", "warning"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            ready = next((line for line in process.stdout if "ready" in line), None)
            if ready is None:
                sys.exit("error: the daemon did not start; its message is above")
            print(ready, end="", flush=True)
            yield
        finally:
            process.terminate()
            process.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description="Two processes share a prompt's KV.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2064, help="the prompt's length")
    parser.add_argument("--size", default="256MiB", help="the pool's size")
    args = parser.parse_args()
    if args.tokens <= 256:
        parser.error("--tokens must be over 256, the length of one chunk")
    if missing := [
        name for name in ("torch", "transformers") if not importlib.util.find_spec(name)
    ]:
        install = f"{sys.executable} -m pip install {' '.join(missing)}"
        sys.exit(f"error: the demo needs {' and '.join(missing)}.\n  Run: {install}")

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # This stops the daemon too.
    pool = f"demo-{os.getpid()}"
    job = (args.model, pool, args.tokens)
    with daemon(pool, args.size):
        try:
            cold = answer_in_new_process(f"1. Prefill with {args.model} and save the KV", *job)
            warm = answer_in_new_process("2. Load it in another process", *job)
        except OSError as error:
            sys.exit(f"error: cannot load {args.model}: {error}")
        if cold.tokens != warm.tokens:
            sys.exit("\nerror: the outputs differ")
        if not warm.reused_tokens:
            sys.exit("\nerror: nothing was reused; is --size too small for this model?")
        ratio = cold.seconds_to_first_token / warm.seconds_to_first_token
        print(f"\nThe outputs are equal, and the first token came {ratio:.1f} times as fast.\n")
        sys.stdout.flush()
        subprocess.run([*SHMCACHE, "stats", "--pool", pool], check=True)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
