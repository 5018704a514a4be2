"""Real vLLM engines, each in a process of its own.

They are forked from one server that has imported vLLM, which is most of an engine's start.
"""

import contextlib
import multiprocessing
import os
import re
import signal
import time
import traceback
from dataclasses import dataclass

import pytest
from prometheus_client import REGISTRY

BLOCK = 32
CHUNK = 64
_TIMEOUT = 600

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker", "vllm.model_executor.models.llama"]
)


def transfer_config(pool, **options):
    return {
        "kv_connector": "ShmCacheConnector",
        "kv_role": "kv_both",
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"pool": pool, "chunk_tokens": CHUNK} | options,
    }


def engine_arguments(model, pool=None, options=None, **overrides):
    from vllm.config import KVTransferConfig

    transfer = pool and KVTransferConfig(**transfer_config(pool, **options or {}))
    return {
        "model": model,
        "kv_transfer_config": transfer,
        "skip_tokenizer_init": True,
        "enforce_eager": True,
        "dtype": "float32",
        "block_size": BLOCK,
        "max_model_len": 1024,
        "max_num_seqs": 4,
        "kv_cache_memory_bytes": 32 << 20,
        "disable_log_stats": False,
    } | overrides


@dataclass
class Result:
    tokens: list
    logprobs: list
    cached: int  # prompt tokens that were not computed: the local hit and the pool's


def assert_same_output(results, expected):
    assert [r.tokens for r in results] == [r.tokens for r in expected]
    for result, reference in zip(results, expected, strict=True):
        assert result.logprobs == pytest.approx(reference.logprobs, abs=2e-3)


class Engine:
    """Starts in the background. `pool=None` means no connector; `options` are the connector's."""

    def __init__(self, model, pool=None, options=None, **overrides):
        self._pipe, theirs = _context.Pipe()
        self._process = _context.Process(
            target=_serve, args=(theirs, model, pool, options, overrides)
        )
        self._process.start()
        theirs.close()

    def call(self, function, *args, **kwargs):
        """`function(llm, ...)` in the engine's process. It must be importable."""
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
        """The connector's counters in vLLM's Prometheus registry, by short name."""
        return self.call(_metrics)

    def close(self):
        self._pipe.close()
        self._process.join(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def _serve(pipe, model, pool, options, overrides):
    os.setsid()  # so that its workers can be killed with it
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM

    try:
        llm = LLM(**engine_arguments(model, pool, options, **overrides))
    except Exception:
        pipe.send((traceback.format_exc(), None))
        return
    try:
        while True:
            function, args, kwargs = pipe.recv()
            try:
                pipe.send((None, function(llm, *args, **kwargs)))
            except Exception:
                pipe.send((traceback.format_exc(), None))
    except EOFError:
        llm.llm_engine.engine_core.shutdown()


def _generate(llm, prompts, max_tokens, **kwargs):
    from vllm import SamplingParams

    sampling = SamplingParams(
        temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0, detokenize=False
    )
    prompts = [p if isinstance(p, dict) else {"prompt_token_ids": p} for p in prompts]
    outputs = llm.generate(prompts, sampling, use_tqdm=False, **kwargs)
    # A server keeps stepping while the connector has work; `LLM.generate` does not.
    while llm.llm_engine.engine_core.engine_core.scheduler.has_requests():
        llm.llm_engine.step()
        time.sleep(0.001)
    return [
        Result(
            list(text.token_ids),
            [
                step[token].logprob
                for token, step in zip(text.token_ids, text.logprobs, strict=True)
            ],
            output.num_cached_tokens,
        )
        for output in outputs
        for text in output.outputs
    ]


def _forget(llm, pool_too):
    return llm.reset_prefix_cache(reset_connector=pool_too)


def _metrics(llm):
    return {
        sample.labels.get("reason") or match[1]: sample.value
        for metric in REGISTRY.collect()
        for sample in metric.samples
        if (match := re.fullmatch(r"vllm:(?:shmcache_|num_(?=preempt))(\w+)_total", sample.name))
    }
