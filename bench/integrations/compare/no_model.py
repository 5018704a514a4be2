"""The same engine as vLLM's real scheduler with no model, which makes many seeds cheap."""

from engines import BLOCK, Result
from simulated_groups import Idle
from simulation import Shape, Simulation, make_config
from vllm.config import KVTransferConfig

from bench.integrations.compare.systems import MAX_PROMPT_TOKENS, TOKEN_BYTES

SHAPE = Shape(
    (Idle(),),
    block=BLOCK,
    blocks=MAX_PROMPT_TOKENS // BLOCK,
    width=TOKEN_BYTES // (2 * 8),
    step_tokens=MAX_PROMPT_TOKENS,
    max_tokens=MAX_PROMPT_TOKENS - 128,
)


class SimulatedEngine(Simulation):
    """It has as much of `engines.Engine` as the benchmark uses, and only shmcache's workers."""

    def __init__(self, model, transfer):
        config = make_config(model, None, SHAPE, kv_transfer_config=KVTransferConfig(**transfer))
        super().__init__(config, SHAPE)

    def generate(self, prompts, max_tokens):
        (prompt,), before = prompts, self.counts["computed_tokens"]
        self.add(prompt, max_tokens)
        self.drain()
        computed = self.counts["computed_tokens"] - before - (max_tokens - 1)
        return [Result([], [], len(prompt) - computed)]
