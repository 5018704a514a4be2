"""Tells how a request ended, which eviction learns from, and records it if there is a trace."""

from __future__ import annotations

import logging
import time

from vllm.config import VllmConfig
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.request import RequestStatus

from shmcache._engine.trace_recorder import RecordedRequest, TraceRecorder
from shmcache.integrations.vllm._options import Options
from shmcache.integrations.vllm._scheduler.state import RequestState

#: The special tokens with which Qwen, GLM, gpt-oss, Llama, DeepSeek and Kimi close a tool call.
_TOOL_CALL_ENDS = (
    *("</tool_call>", "<|call|>", "<|eom_id|>", "<|tool_calls_section_end|>"),
    "<\uff5ctool\u2581calls\u2581end\uff5c>",
)
_LAST_TOKENS = 3  # A line break and the end of the turn may follow the call.

logger = logging.getLogger(f"vllm.{__name__}")


class Endings:
    def __init__(self, config: VllmConfig, options: Options, chunk_tokens: int) -> None:
        self._chunk_tokens = chunk_tokens
        self._tool_call_ends = _tool_call_ends(config)
        self._recorder = None
        if options.trace_dir:
            folder, limit = options.trace_dir, options.trace_size
            self._recorder = TraceRecorder(folder, chunk_tokens, logger, limit)

    def end(self, state: RequestState) -> None:
        """Settle `state.finish_reason`, and write the request's row of the trace."""
        state.finish_reason = state.controls.finish_reason or self._finish_reason(state)
        match = next(iter(state.matches.values()), None)
        if match is None or self._recorder is None or not self._recorder.recording:
            return
        tokens = state.request.num_prompt_tokens
        self._recorder.record(
            RecordedRequest(
                state.began,
                time.time() - state.began,
                state.finish_reason,
                tokens,
                match.scope.namespace,
                match.digests.get(0, tokens // self._chunk_tokens),
            )
        )

    def close(self) -> None:
        if self._recorder is not None:
            self._recorder.close()

    def _finish_reason(self, state: RequestState) -> str | None:
        request = state.request
        if request.status == RequestStatus.FINISHED_LENGTH_CAPPED:
            return "length"
        if not self._tool_call_ends.isdisjoint(request.output_token_ids[-_LAST_TOKENS:]):
            return "tool_calls"
        return "stop" if request.status == RequestStatus.FINISHED_STOPPED else None


def _tool_call_ends(config: VllmConfig) -> set[int]:
    try:
        tokenizer = cached_tokenizer_from_config(config.model_config)
        vocabulary = tokenizer.get_added_vocab() if tokenizer else {}
    except Exception as error:  # Eviction does nearly as well without knowing of tool calls.
        logger.debug("shmcache: the tokenizer's special tokens are not known: %s", error)
        return set()
    return {vocabulary[token] for token in _TOOL_CALL_ENDS if token in vocabulary}
