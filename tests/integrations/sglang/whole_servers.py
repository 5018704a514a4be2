"""Whole SGLang servers with tiny models, launched with the manual's flags."""

import base64
import contextlib
import json
import multiprocessing
import os
import pickle
import random
import shlex
import signal
import socket
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
import torch
from pages import code_blocks
from safetensors.torch import load_file, save_file

PAGE = 64
VOCABULARY = 512
_KEY = "test"
_PATIENCE = 300
_READY = ("Uvicorn running", "ready to roll")
_ON_THE_CPU = """
    --device cpu --attention-backend torch_native --dtype float32 --grammar-backend none
    --skip-tokenizer-init --skip-server-warmup --sleep-on-idle --max-total-tokens 2048
    --context-length 1024 --max-running-requests 32 --host 127.0.0.1"""
_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.15,  # Large enough for the context to decide each token.
}
_KINDS = {
    "dense": ("llama", {}),
    "sliding": (
        "gemma2",
        {"head_dim": 64, "sliding_window": 128, "hidden_act": "gelu_pytorch_tanh"},
    ),
    "mla": (
        "deepseek_v2",
        {"kv_lora_rank": 64, "q_lora_rank": None, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32}
        | {
            "v_head_dim": 32,
            "first_k_dense_replace": 2,
            "num_experts_per_tok": 2,
            "moe_layer_freq": 1,
        }
        | {
            "rope_scaling": {
                "type": "yarn",
                "factor": 2.0,
                "original_max_position_embeddings": 2048,
            }
        },
    ),
}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "sglang_patches"])


def write_model(folder, kind="dense", seed=0):
    import transformers

    torch.manual_seed(seed)
    name, settings = _KINDS[kind]
    config = transformers.AutoConfig.for_model(name, **_SMALL | settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def write_adapter(folder, seed):
    torch.manual_seed(seed)
    targets, weights = ["q_proj", "k_proj", "v_proj"], {}
    for layer in range(2):
        for target in targets:
            name = f"base_model.model.model.layers.{layer}.self_attn.{target}"
            weights[f"{name}.lora_A.weight"] = torch.randn(8, 128) / 5
            weights[f"{name}.lora_B.weight"] = torch.randn(128, 8) / 5
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(weights, folder / "adapter_model.safetensors")
    return str(folder)


def prompt(seed, length=300):
    return random.Random(seed).choices(range(3, VOCABULARY), k=length)


def manual_flags(recipe):
    """The flags of the manual's command for "linker" or "hicache", but for the model's path."""
    block = code_blocks("engines/sglang.md", "sh")[("linker", "hicache").index(recipe)]
    words = shlex.split(block.replace("\\\n", ""))
    return words[words.index("--model-path") + 2 :]


@dataclass
class Answer:
    tokens: list
    logprobs: list
    cached: int

    def is_like(self, other):
        is_close = self.logprobs == pytest.approx(other.logprobs, abs=2e-3)
        return self.tokens == other.tokens and is_close


def request_for(tokens, **more):
    sampling = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
    return {"input_ids": tokens, "sampling_params": sampling, "return_logprob": True, **more}


def answer_of(reply):
    info = reply["meta_info"]
    logprobs = [logprob for logprob, *_ in info["output_token_logprobs"]]
    return Answer(reply["output_ids"], logprobs, info["cached_tokens"])


def _run_engine(pipe, flags, pool, weights, tokens):
    os.environ["SHMCACHE_POOL"] = pool
    import sglang
    from sglang.srt.server_args import prepare_server_args

    engine = sglang.Engine(server_args=prepare_server_args(flags))
    try:
        answers = [answer_of(engine.generate(**request_for(tokens)))]
        engine.begin_weight_update()
        engine.update_weights_from_tensor(list(load_file(f"{weights}/model.safetensors").items()))
        engine.end_weight_update()
        pipe.send([*answers, answer_of(engine.generate(**request_for(tokens)))])
    finally:
        engine.shutdown()


def engine_answers_around_an_update(model, recipe, pool, weights, tokens):
    """What an `sglang.Engine` answers before and after it is given the tensors in `weights`."""
    flags, (ours, theirs) = [*_flags(model, recipe), *_ON_THE_CPU.split()], _context.Pipe()
    process = _context.Process(target=_run_engine, args=(theirs, flags, pool, weights, tokens))
    process.start()
    theirs.close()
    try:
        assert ours.poll(_PATIENCE)
        return ours.recv()
    finally:
        process.join(_PATIENCE)


def _flags(model, recipe):
    flags = manual_flags(recipe) if recipe else ["--page-size", str(PAGE)]
    if recipe == "hicache":  # The manual's buffer is for a real model.
        flags += ["--hicache-size", "0", "--hicache-ratio", "1.2"]
    return [*flags, "--model-path", model]


def _serve(flags, pool, log, before_start):
    os.setsid()
    os.environ["SHMCACHE_POOL"] = pool
    with open(log, "w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    from sglang.launch_server import run_server
    from sglang.srt.server_args import prepare_server_args

    before_start()
    arguments = prepare_server_args(flags)
    # Without this list, SGLang wants a NUMA node for each rank.
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join("0" * arguments.tp_size)
    run_server(arguments)


def import_from(folder):
    """As `before_start`, this gives a server the shmcache in that folder."""
    assert "shmcache" not in sys.modules
    sys.path.insert(0, str(folder))


def _nothing():
    pass


class Server:
    """Starts in the background. With no `recipe` it has no pool.

    `before_start` is an importable function, which is called before the scheduler is forked.
    """

    def __init__(self, model, recipe, pool, log, *flags, before_start=_nothing):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        own = [*_flags(model, recipe), "--port", str(self._port), "--admin-api-key", _KEY]
        self._log, self._is_ready = Path(log), False
        arguments = ([*own, *_ON_THE_CPU.split(), *map(str, flags)], pool, log, before_start)
        self._process = _context.Process(target=_serve, args=arguments)
        self._process.start()

    @property
    def log(self):
        return self._log.read_text()

    def wait(self):
        give_up = time.monotonic() + _PATIENCE
        while not self._is_ready:
            assert self._process.is_alive() and time.monotonic() < give_up, self.log
            self._is_ready = self._log.exists() and all(line in self.log for line in _READY)
            time.sleep(0.05)
        return self

    def post(self, path, method="POST", **body):
        self.wait()
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {_KEY}"}
        url, data = f"http://127.0.0.1:{self._port}/{path}", json.dumps(body).encode()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(
                urllib.request.Request(url, data, headers, method=method), timeout=_PATIENCE
            ) as reply:
                return reply.read()
        except OSError as error:
            raise AssertionError(f"{path}: {error}\n{self.log[-6000:]}") from None

    def ask(self, tokens, **more):
        return answer_of(json.loads(self.post("generate", **request_for(tokens, **more))))

    def ask_at_once(self, prompts):
        with ThreadPoolExecutor(len(prompts)) as threads:
            return list(threads.map(self.wait().ask, prompts))

    def update(self, weights, *, ranks=1, **request):
        """Send the tensors in a model's folder, as a trainer does."""
        tensors = list(load_file(f"{weights}/model.safetensors").items())
        packed = [base64.b64encode(pickle.dumps(tensors)).decode()] * ranks
        self.post("begin_weight_update")
        self.post("update_weights_from_tensor", serialized_named_tensors=packed, **request)
        self.post("end_weight_update")

    def forget(self):
        """Wait for the server's saves, and empty its own cache."""
        self.post("flush_cache?timeout=60")

    def close(self):
        with contextlib.suppress(psutil.Error):
            family = psutil.Process(self._process.pid).children(recursive=True)
            files = {m.path for process in family for m in process.memory_maps()}
            for path in files:
                if path.startswith("/dev/shm/sglang_"):
                    Path(path).unlink(missing_ok=True)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
