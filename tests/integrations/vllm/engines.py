"""Real vLLM engines, each in a process of its own.

On the CPU they are forked from one server that has imported vLLM, which is most of an engine's
start. On the stand-in for CUDA they are not, since importing vLLM there initialises CUDA.
"""

import asyncio
import contextlib
import importlib.util
import inspect
import multiprocessing
import os
import re
import signal
import time
import traceback
import uuid
from dataclasses import dataclass
from pathlib import Path

import engine_patches
import pytest
from prometheus_client import REGISTRY
from tiny_models import new_prompt

BLOCK = 32
CHUNK = 64
_TIMEOUT = 600

ON_GPU = importlib.util.find_spec("stand_in") is not None
_context = multiprocessing.get_context("spawn" if ON_GPU else "forkserver")
_context.set_forkserver_preload(
    [
        "pytest",
        "vllm.entrypoints.llm",
        "vllm.v1.engine.async_llm",
        "vllm.v1.worker.cpu_worker",
        "vllm.model_executor.layers.mamba.mamba_mixer2",
        "vllm.model_executor.models.llama",
        "vllm.model_executor.models.transformers",
        "shmcache.integrations.vllm.connector",
    ]
)


def transfer_config(pool, **options):
    """An option that is None is left to the connector's default."""
    options = {"pool": pool, "chunk_tokens": CHUNK} | options
    return {
        "kv_connector": "ShmCacheConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {k: v for k, v in options.items() if v is not None},
    }


def engine_arguments(model, pool=None, options=None, **overrides):
    from vllm.config import KVTransferConfig

    transfer = pool and KVTransferConfig(**transfer_config(pool, **options or {}))
    # On a GPU, a fixed size would turn off the extensible KV cache, which is vLLM's default.
    memory = {"gpu_memory_utilization": 0.005} if ON_GPU else {"kv_cache_memory_bytes": 32 << 20}
    return {
        "model": model,
        "kv_transfer_config": transfer,
        "skip_tokenizer_init": True,
        "enforce_eager": True,
        "dtype": "float32",
        "block_size": BLOCK,
        "max_model_len": 1024,
        "max_num_seqs": 4,
        "async_scheduling": ON_GPU,
        "disable_log_stats": False,
        **memory,
    } | overrides


@dataclass
class Result:
    tokens: list
    logprobs: list
    cached: int  # prompt tokens that were not computed: the local hit and the pool's


def assert_same_output(results, expected):
    assert [r.tokens for r in results] == [r.tokens for r in expected], (results, expected)
    for result, reference in zip(results, expected, strict=True):
        assert result.logprobs == pytest.approx(reference.logprobs, abs=2e-3), (result, reference)


def check_boundaries(writer, reader, oracle, lengths, block=BLOCK):
    """A new prompt of each length hits in `reader`, whatever its own prefix cache holds."""
    for length in lengths:
        tokens = new_prompt(length)
        expected = oracle.generate([tokens])
        assert_same_output(writer.generate([tokens]), expected)
        for local in range(0, length, block):
            reader.forget()
            if local:
                reader.generate([[*tokens[:local], 1]], 1)
            results = reader.generate([tokens])
            assert_same_output(results, expected)
            hit = max(local, min(length // CHUNK * CHUNK, length - 1))
            assert results[0].cached == hit, f"{results[0].cached} of {length}, with {local} local"


def check_chat(engines, oracle, lengths):
    """A chat goes to each engine in turn, and computes at most one token that was seen before."""
    chat = []
    for turn, length in enumerate(lengths):
        seen, engine = len(chat), engines[turn % len(engines)]
        chat += new_prompt(length)
        engine.forget()
        results = engine.generate([chat], 7)
        assert_same_output(results, oracle.generate([chat], 7))
        assert seen - 1 <= results[0].cached <= seen
        chat += results[0].tokens


def _leave_out_partial_blocks(llm, leave_out):
    """Loads then skip the last block of each tail."""
    from shmcache._transfer import SKIP
    from shmcache.integrations.vllm._groups import Group, StateGroup

    def spoil(right):
        def tail_to_load(*arguments):
            rows = right(*arguments)
            rows.blocks[max(i for i, block in enumerate(rows.blocks) if block != SKIP)] = SKIP
            return rows

        tail_to_load.__wrapped__ = right
        return tail_to_load

    for kind in (Group, StateGroup):
        kind.tail_to_load = (spoil if leave_out else inspect.unwrap)(kind.tail_to_load)


def check_that_a_chat_needs_its_tails(engines, oracle):
    engines[1].call(_leave_out_partial_blocks, True)
    try:
        with pytest.raises(AssertionError, match="Result"):
            check_chat(engines, oracle, [9, 2])
    finally:
        engines[1].call(_leave_out_partial_blocks, False)


def _files_between_ranks(group):
    """The shared memory through which a process group's ranks talk. vLLM never removes it."""
    names = set()
    for maps in Path("/proc").glob("[0-9]*/maps"):
        with contextlib.suppress(OSError):  # The process has ended.
            if os.getpgid(int(maps.parent.name)) == group:
                names.update(re.findall(r"/dev/shm/vllm_dist_\S+", maps.read_text()))
    return [Path(name) for name in names]


class Engine:
    """Starts in the background. `pool=None` means no connector; `options` are the connector's.

    The engine is an `LLM` with its core in the same process. With `served` it is an `AsyncLLM`
    with its cores in other processes, as in `vllm serve`, and only `call` works. `before_start` is
    an importable function, which is called in the engine's process.
    """

    def __init__(self, model, pool=None, options=None, *, served=False, env=None, **overrides):
        self._pipe, theirs = _context.Pipe()
        self._process = _context.Process(
            target=_serve, args=(theirs, served, env or {}, model, pool, options, overrides)
        )
        self._process.start()
        theirs.close()
        self.pid = self._process.pid

    def call(self, function, *args, **kwargs):
        """`function(llm, ...)` in the engine's process. It must be importable, and may be async."""
        with contextlib.suppress(BrokenPipeError):  # it failed to start, and has said why
            self._pipe.send((function, args, kwargs))
        assert self._pipe.poll(_TIMEOUT), "the engine is stuck"
        failure, value = self._pipe.recv()
        if failure:
            raise RuntimeError(failure)
        return value

    def generate(self, prompts, max_tokens=6, **kwargs):
        """Greedy results for a batch. When it returns, all of the batch's saves have ended."""
        return self.call(_generate, prompts, max_tokens, **kwargs)

    def forget(self, *, pool_too=False):
        """Empty the engine's own prefix cache."""
        assert self.call(_forget, pool_too)

    def metrics(self):
        """The connector's counters in vLLM's registry, and a few of vLLM's, by short name."""
        return self.call(_metrics)

    def close(self):
        leftovers = _files_between_ranks(self.pid)
        self._pipe.close()
        self._process.join(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()
        for file in leftovers:
            file.unlink(missing_ok=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _start(served, arguments):
    from vllm import LLM, AsyncEngineArgs
    from vllm.v1.engine.async_llm import AsyncLLM

    if served:
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments))
        return llm, llm.shutdown
    llm = LLM(**arguments)
    return llm, llm.llm_engine.engine_core.shutdown


def _serve(pipe, served, env, model, pool, options, overrides):
    os.setsid()  # so that its workers can be killed with it
    os.environ.update(env, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    loop = asyncio.new_event_loop()
    try:
        engine_patches.apply()
        overrides.pop("before_start", lambda: None)()
        llm, shut_down = _start(served, engine_arguments(model, pool, options, **overrides))
    except Exception:
        pipe.send((traceback.format_exc(), None))
        with contextlib.suppress(
            EOFError, OSError
        ):  # an unread call would make the pipe lose the answer
            pipe.recv_bytes()
        return
    try:
        while True:
            function, args, kwargs = pipe.recv()
            try:
                value = function(llm, *args, **kwargs)
                pipe.send(
                    (None, loop.run_until_complete(value) if inspect.iscoroutine(value) else value)
                )
            except Exception:
                pipe.send((traceback.format_exc(), None))
    except EOFError:
        shut_down()


def greedy(max_tokens, **settings):
    from vllm import SamplingParams

    return SamplingParams(
        temperature=0,
        max_tokens=max_tokens,
        ignore_eos=True,
        logprobs=0,
        detokenize=False,
        **settings,
    )


def result_of(output):
    (text,) = output.outputs
    steps = zip(text.token_ids, text.logprobs, strict=True)
    logprobs = [step[token].logprob for token, step in steps]
    return Result(list(text.token_ids), logprobs, output.num_cached_tokens)


def core_of(llm):
    return llm.llm_engine.engine_core.engine_core


def finish_saves(llm):
    """`LLM.generate` gives its last saves only two seconds, and a busy machine may need more."""
    while core_of(llm).scheduler.has_requests():
        llm.llm_engine.step()
        time.sleep(0.001)


def _generate(llm, prompts, max_tokens, **kwargs):
    prompts = [p if isinstance(p, dict) else {"prompt_token_ids": p} for p in prompts]
    outputs = llm.generate(prompts, greedy(max_tokens), use_tqdm=False, **kwargs)
    finish_saves(llm)
    return list(map(result_of, outputs))


async def ask(llm, tokens, max_tokens=6, **kwargs):
    """The greedy result of a served engine."""
    request = {"prompt_token_ids": tokens}
    outputs = llm.generate(request, greedy(max_tokens), uuid.uuid4().hex, **kwargs)
    return result_of([output async for output in outputs][-1])


def lose_second_chunk_of_next_load(llm):
    from shmcache._transfer.host import HostTransfer

    load = HostTransfer.load

    def lose(self, cache, keys, *rest):
        HostTransfer.load = load
        cache.delete(keys[1])
        return load(self, cache, keys, *rest)

    HostTransfer.load = lose


def _forget(llm, pool_too):
    return llm.reset_prefix_cache(reset_connector=pool_too)


def _metrics(llm):
    return {
        sample.labels.get("reason") or match[1]: sample.value
        for metric in REGISTRY.collect()
        for sample in metric.samples
        if (
            match := re.fullmatch(
                r"vllm:(?:shmcache_|num_(?=preempt)|(?=external))(\w+)_total", sample.name
            )
        )
    }
