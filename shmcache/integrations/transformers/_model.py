"""What `PromptCache` needs to know about a model: whether its KV can be shared, and its weights."""

from __future__ import annotations

import hashlib
import inspect
import math
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from shmcache.integrations._common.live_weights import LiveWeights

_HASH_THREADS = 8
#: The packages whose hooks only record or move tensors.
_HARMLESS_HOOKS = ("shmcache", "transformers", "accelerate", "torch")
_WINDOW_MASKS = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")


def check_supported(model: PreTrainedModel) -> None:
    """Refuse a model whose KV is not decided by its weights and the tokens so far."""
    config, name = model.config, type(model).__name__
    if model.training:
        raise ValueError(f"{name} is in training mode; call model.eval() first")
    if getattr(model, "peft_config", None):
        raise ValueError(f"{name} has adapters, which can be switched; merge them first")
    if config.is_encoder_decoder or config.get_text_config(decoder=True) is not config:
        raise ValueError(f"{name} is not a text-only decoder, the only kind that PromptCache takes")
    if getattr(config, "use_bidirectional_attention", False) or not getattr(
        config, "is_causal", True
    ):
        raise ValueError(f"{name} attends to later tokens, so a prefix's KV cannot be reused")
    for layer in DynamicCache(config=config).layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise ValueError(
                f"{name} keeps a {type(layer).__name__}; PromptCache takes only full and "
                "sliding-window attention"
            )


def rope_limit(config: PreTrainedConfig) -> float:
    """Return the length from which RoPE, and so the KV of every token, depends on the length."""
    rope = getattr(config, "rope_parameters", None) or {}
    limit = math.inf
    for layer_kind in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        kind = layer_kind.get("rope_type", "default")
        if "dynamic" in kind:
            limit = min(limit, config.max_position_embeddings)
        elif kind == "longrope":
            limit = min(limit, layer_kind["original_max_position_embeddings"])
    return limit


def caps_attention_scores(model: PreTrainedModel) -> bool:
    """Return whether the model's kernel caps attention scores, where its default one would not.

    The default kernel, SDPA, ignores the cap. Newer releases of transformers refuse it for such a
    model, so that every kernel agrees.
    """
    kernel = getattr(model.config, "_attn_implementation", "sdpa")
    if not getattr(model, "_supports_sdpa", True):
        return False
    return bool(getattr(model.config, "attn_logit_softcapping", None)) and kernel != "sdpa"


def unmasked_window(model: PreTrainedModel) -> float:
    """Return the size of a sliding window that no attention mask enforces, or infinity.

    Such a model, for example Moshi, relies on its cache to drop old tokens. Beyond the window, its
    KV depends on how the sequence was divided among forward passes.
    """
    sources = {sys.modules.get(type(module).__module__) for module in model.modules()}
    if any(hasattr(source, name) for source in sources for name in _WINDOW_MASKS):
        return math.inf
    layers = DynamicCache(config=model.config).layers
    return min((layer.sliding_window for layer in layers if layer.is_sliding), default=math.inf)


def precision(model: PreTrainedModel) -> torch.dtype:
    """Return the dtype in which the model would compute now, which autocast can lower."""
    device = model.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else model.dtype


def prefill(model: PreTrainedModel, tokens: list[int], past: DynamicCache) -> None:
    """Add the KV of `tokens` to `past`, in one plain forward pass."""
    parameters = inspect.signature(model.forward).parameters
    # Recent releases renamed the argument, but a model with code of its own may not have.
    options = {"cache" if "cache" in parameters else "past_key_values": past}
    if "logits_to_keep" in parameters:
        options["logits_to_keep"] = 1
    input_ids = torch.tensor([tokens], device=model.device)
    mask = input_ids.new_ones((1, past.get_seq_length() + len(tokens)))
    with torch.no_grad():
        model(input_ids, attention_mask=mask, use_cache=True, **options)


def one_token_kv(model: PreTrainedModel) -> list[torch.Tensor]:
    """Return the KV of one token, which shows the shape, dtype and device of each layer's KV."""
    past = DynamicCache()
    prefill(model, [0], past)
    kv = kv_tensors(past)
    if not kv or any(part is None or part.dim() != 4 or part.shape[2] != 1 for part in kv):
        raise ValueError(f"{type(model).__name__} does not keep keys and values for each token")
    return kv


def kv_tensors(past: DynamicCache) -> list[torch.Tensor]:
    """Return the keys and then the values of each layer in turn. An unused layer has None."""
    return [getattr(layer, name, None) for layer in past.layers for name in ("keys", "values")]


def write_count(tensor: torch.Tensor) -> int:
    """Return torch's count of in-place writes, which tensors made in inference mode lack."""
    return 0 if tensor.is_inference() else int(tensor._version)


def weight_stamps(model: PreTrainedModel) -> list[tuple[int, int]]:
    """Return a value that changes when a weight is replaced or written, without reading any."""
    return [(weight.data_ptr(), write_count(weight)) for weight in model.parameters()]


def watch_weights(model: PreTrainedModel) -> LiveWeights | None:
    """Begin to watch for the writes that torch does not count, as those through `.data`.

    Returns None if the weights are offloaded, or in a type of tensor that hides its bytes.
    """
    weights = LiveWeights([model])
    try:
        weights.watch()
    except (ValueError, RuntimeError):
        return None
    return weights


def foreign_hook(model: PreTrainedModel) -> str:
    """Return the name of a forward hook of the user's that runs on the model, or ""."""
    everywhere = torch.nn.modules.module
    tables = [everywhere._global_forward_pre_hooks, everywhere._global_forward_hooks]
    for module in model.modules():
        tables += [module._forward_pre_hooks, module._forward_hooks]
    for table in tables:
        for hook in table.values():
            function = getattr(hook, "func", hook)
            if str(function.__module__).split(".")[0] not in _HARMLESS_HOOKS:
                return str(getattr(function, "__qualname__", function))
    return ""


def hash_weights(model: PreTrainedModel) -> str:
    """Return a SHA-256 of every weight and buffer, as they are in memory."""

    def hash_one(name: str, weight: torch.Tensor) -> bytes:
        if not torch.is_tensor(weight) or weight.is_meta or type(weight.data) is not torch.Tensor:
            raise ValueError(f"cannot read {name} to hash it; pass weights_version instead")
        hashed = hashlib.sha256(f"{name} {weight.dtype} {tuple(weight.shape)}".encode())
        hashed.update(weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        return hashed.digest()

    # Buffers outside the state count too: `model.to(dtype)` rounds RoPE's frequencies for good.
    weights = {**model.state_dict(), **dict(model.named_buffers())}
    with ThreadPoolExecutor(_HASH_THREADS) as threads:
        digests = threads.map(hash_one, weights, weights.values())
        return hashlib.sha256(b"".join(digests)).hexdigest()
