"""Everything that the connector takes from vLLM's insides, and every test of vLLM's version.

`blocks.py` changes the scheduler's blocks and steps, and `events.py` makes and publishes KV events.
The rest of the connector uses only vLLM's connector interface, its public settings, and the fields
of a `Request` that are listed here. `check` proves at start-up that all of this is still there.
So that it can say what is missing, this module imports nothing of vLLM until it is needed.
"""

from __future__ import annotations

import functools
import inspect
import math
import pkgutil
import re
import sys
import traceback
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import vllm

if TYPE_CHECKING:
    import torch
    from vllm.config import KVTransferConfig, VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.request import Request

OLDEST, NEWEST_TESTED = (0, 33), (0, 36)

_NAMES = {
    "Attention": "vllm.model_executor.layers.attention:Attention",
    "KVCacheBlockCopy": "vllm.v1.core.kv_cache_utils:KVCacheBlockCopy",
    "KVConnectorBlockState": "vllm.v1.core.sched.output:KVConnectorBlockState",
    "LAYERWISE_INFO": "vllm.model_executor.model_loader.reload.layerwise:LAYERWISE_INFO",
    "LLMEngine": "vllm.v1.engine.llm_engine:LLMEngine",
    "MultiConnector": "vllm.distributed.kv_transfer.kv_connector.v1.multi_connector:MultiConnector",
    "PrefillPrefixLMAttention": "vllm.model_executor.layers.attention:PrefillPrefixLMAttention",
    "QKVParallelLinear": "vllm.model_executor.layers.linear:QKVParallelLinear",
    "Scheduler": "vllm.v1.core.sched.scheduler:Scheduler",
    "WorkerLoRAManager": "vllm.lora.worker_manager:WorkerLoRAManager",
    "cached_tokenizer_from_config": "vllm.tokenizers:cached_tokenizer_from_config",
    "current_platform": "vllm.platforms:current_platform",
    "environment_variables": "vllm.envs:environment_variables",
    "get_adapter_absolute_path": "vllm.lora.utils:get_adapter_absolute_path",
    "get_hash_fn_by_name": "vllm.utils.hashing:get_hash_fn_by_name",
    "get_request_block_hasher": "vllm.v1.core.kv_cache_utils:get_request_block_hasher",
    "group_kernel_blocks": "vllm.v1.kv_cache_interface:group_kernel_blocks",
    "kv_cache_utils": "vllm.v1.core:kv_cache_utils",
    "maybe_convert_block_hash": "vllm.v1.core.kv_cache_utils:maybe_convert_block_hash",
    "resolve_block_hashes": "vllm.v1.core.kv_cache_utils:resolve_block_hashes",
    "to_event_extra_keys": "vllm.v1.core.kv_cache_utils:to_event_extra_keys",
}
#: The attributes that the connector uses of each of vLLM's objects.
_ATTRIBUTES = {
    "Request": """
        request_id status priority arrival_time all_token_ids output_token_ids num_tokens
        max_tokens num_prompt_tokens num_computed_tokens num_in_flight_tokens shared_prefix_boundary
        cache_salt lora_request mm_features prompt_embeds prompt_is_token_ids kv_hints
        resumable session_id kv_transfer_params is_finished""",
    "Scheduler": "_mamba_block_aligned_split",
    "KVConnectorBlockState": "boundary_state_offloads",
    "SchedulerOutput": """
        num_scheduled_tokens total_num_scheduled_tokens scheduled_spec_decode_tokens
        kv_connector_block_state kv_cache_block_copies""",
    "KVConnectorOutput": "finished_recving kv_connector_worker_meta",
    "KVCacheManager": """
        block_pool coordinator enable_caching kv_cache_event_metadata get_blocks allocate_slots
        get_computed_blocks cache_blocks evict_blocks free reset_prefix_cache take_events""",
    "BlockPool": """
        blocks touch free_blocks get_new_blocks get_num_free_blocks enable_kv_cache_events
        hash_block_size num_hash_lookahead_tokens""",
    "KVCacheBlock": "block_id is_null ref_cnt",
    "SingleTypeKVCacheManager": "block_size get_num_skipped_tokens remove_skipped_blocks",
    "WorkerLoRAManager": "_load_adapter list_adapters",
    "LLMEngine": "step",
}
#: The calls that are first made while the engine serves: how many arguments each is given by
#: position, and then those that it is given by name.
_CALLS: dict[str, dict[str, Any]] = {
    "KVCacheManager": {
        "allocate_slots": (2, "reserved_blocks"),
        "cache_blocks": (2,),
        "evict_blocks": (1,),
        "free": (1,),
        "get_blocks": (1,),
        "get_computed_blocks": (1,),
    },
    "BlockPool": {"touch": (1,), "free_blocks": (1,), "get_new_blocks": (1,)},
    "SingleTypeKVCacheManager": {"get_num_skipped_tokens": (1,), "remove_skipped_blocks": (2,)},
    "Scheduler": {"_mamba_block_aligned_split": (5,)},
}


class Uncached(Exception):
    """The engine has to run without the cache. The message completes "because"."""


def version() -> tuple[int, ...]:
    """The major and minor version. A build that has no version counts as a new one."""
    found = re.match(r"(\d+)\.(\d+)", vllm.__version__)
    release = tuple(map(int, found.groups())) if found else (0, 0)
    # A build from a checkout with no tags calls itself 0.1.dev or 0.0.0.
    return release if release > (0, 1) else (sys.maxsize, 0)


def is_tested() -> bool:
    return version() <= NEWEST_TESTED


def require_supported_version() -> None:
    if version() < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        raise ValueError(f"shmcache needs vLLM {oldest} or later, and this is {vllm.__version__}.")


def get(name: str) -> Any:
    """Return one of the names that vLLM does not promise to keep."""
    try:
        return pkgutil.resolve_name(_NAMES[name])
    except (ImportError, AttributeError) as error:
        raise Uncached(f"vLLM has no {_NAMES[name]} ({error})") from None


def check() -> None:
    """Raise `Uncached` unless all is there that can be checked without a running engine."""
    from vllm import SamplingParams
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.outputs import KVConnectorOutput
    from vllm.v1.request import Request

    for name in _NAMES:
        get(name)
    request = Request("check", [0], SamplingParams(), None)
    reads_no_cache(request)
    require("Request", request)
    require("SchedulerOutput", output := SchedulerOutput.make_empty())
    exported_states(output)
    require(
        "KVConnectorBlockState", SimpleNamespace(**get("KVConnectorBlockState").__annotations__)
    )
    require("KVConnectorOutput", KVConnectorOutput())
    for name in ("WorkerLoRAManager", "LLMEngine", "Scheduler"):
        require(name, get(name))


def require(kind: str, instance: object) -> None:
    """Raise `Uncached` unless one of vLLM's objects has all that is listed for its kind."""
    if missing := [name for name in _ATTRIBUTES[kind].split() if not hasattr(instance, name)]:
        raise Uncached(f"vLLM's {kind} has no {', '.join(missing)}")
    for name, (count, *keywords) in _CALLS.get(kind, {}).items():
        try:
            inspect.signature(getattr(instance, name)).bind(
                *range(count), **dict.fromkeys(keywords)
            )
        except TypeError as error:
            raise Uncached(f"vLLM's {kind}.{name} has other parameters ({error})") from None


def wrap(owner: type, method: str, wrapper: Callable[..., Any]) -> None:
    """Make a method of one of vLLM's classes call `wrapper(original, ...)`, once in a process."""
    original = getattr(owner, method)
    if getattr(original, "shmcache_wrapper", None) is wrapper:
        return

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    vars(wrapped)["shmcache_wrapper"] = wrapper
    setattr(owner, method, wrapped)


# The engine's settings


def wrap_embedding_inputs(owner: type, wrapper: Callable[..., None]) -> None:
    """Wrap the step in which `VllmConfig` opens a consumer of KV to embeddings, if it has one."""
    if hasattr(owner, "_resolve_mm_embedding_inputs"):
        wrap(owner, "_resolve_mm_embedding_inputs", wrapper)


def enclosing_config() -> KVTransferConfig | None:
    """The settings of the MultiConnector that is making this one, which a child is not told."""
    parent = _outermost_caller(get("MultiConnector"))
    return parent._kv_transfer_config if parent else None


def offloads_to_own_memory(settings: dict[str, Any]) -> bool:
    """Whether an OffloadingConnector with these settings keeps KV only in its engine's memory."""
    from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
    from vllm.v1.kv_offload.factory import OffloadingSpecFactory

    try:
        spec = OffloadingSpecFactory.get_spec_cls(settings)
    except Exception:  # That connector will report its own mistake.
        return False
    return issubclass(spec, CPUOffloadingSpec) and not settings.get("secondary_tiers")


def watch_scheduler() -> Callable[[], Any]:
    """A weak reference to the scheduler that is being made. One of another design gives None."""
    scheduler = _outermost_caller(get("Scheduler"))
    return weakref.ref(scheduler) if scheduler else lambda: None


def encoded_media(scheduler: Any) -> Collection[str] | None:
    """The media in a scheduler's encoder cache, or None for a cache of another design."""
    return getattr(getattr(scheduler, "encoder_cache_manager", None), "cached", None)


def is_paused(scheduler: Any) -> bool:
    """Whether a scheduler is paused, as it also is while the engine sleeps."""
    return bool(getattr(scheduler, "pause_state", False))


def _outermost_caller(kind: type) -> Any:
    callers = [frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None)]
    return next((one for one in reversed(callers) if isinstance(one, kind)), None)


def siblings_share_handshakes() -> bool:
    """Whether a MultiConnector gives one child's handshake to all the others."""
    return version() < (0, 35)


def started_ns(config: VllmConfig) -> int:
    """vLLM names an instance by the time of its start, which is before it reads any weights."""
    return int(re.findall(r"\d+", config.instance_id)[0])


def layers_of(config: VllmConfig) -> dict[str, Any]:
    """The layers that have KV, and some others, by the names that their KV tensors have."""
    return dict(config.compilation_config.static_forward_context)


def reads_no_cache(request: Request) -> bool:
    """True, for example, if the request wants log probabilities for its whole prompt."""
    if version() < (0, 34):
        return bool(request.skip_reading_prefix_cache)
    return bool(request.skip_reading_external_kv)


def publishes_events(config: VllmConfig) -> bool:
    events = config.kv_events_config
    return bool(events and events.enable_kv_cache_events and events.publisher != "null")


def weights_come_from_peers(config: VllmConfig) -> bool:
    return version() >= (0, 36) and bool(getattr(config.model_share_config, "peers", None))


# A worker's model

_weight_loads = 0


def models_of(config: VllmConfig) -> list[torch.nn.Module]:
    """This engine's model and its drafter. A process may hold other engines' models too."""
    modules = list(get("LAYERWISE_INFO"))  # vLLM lists every module of every model here.
    inner = {id(child) for module in modules for child in module.children()}
    ours = {id(layer) for layer in layers_of(config).values()}
    tops = (module for module in modules if id(module) not in inner)
    if not (models := [top for top in tops if not ours.isdisjoint(map(id, top.modules()))]):
        raise Uncached("its model cannot be found, so that its weights cannot be checked")
    return models


def count_weight_loads(models: Iterable[torch.nn.Module]) -> None:
    """Have `weight_loads` count each call by which vLLM is asked to load new weights."""
    for kind in {type(module) for model in models for module in model.modules()}:
        if hasattr(kind, "load_weights"):
            wrap(kind, "load_weights", _counted)
    if workers := sys.modules.get("vllm.v1.worker.gpu_worker"):  # Those of a CPU derive from it.
        for method in ("reload_weights", "update_weights", "finish_weight_update"):
            wrap(workers.Worker, method, _counted)


def weight_loads() -> int:
    return _weight_loads


def _counted(load: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    global _weight_loads
    _weight_loads += 1
    return load(*arguments, **keywords)


def hidden_weights(module: Any) -> Iterator[torch.Tensor]:
    """Tensors that stand for the weights which a module keeps in no parameter."""
    import torch

    for name, value in vars(module).items():  # MLA derives these from a projection's weights.
        if name.startswith("W_") and torch.is_tensor(value):
            yield value
    if getattr(module, "cpu_linear", None) and not module.weight.numel():
        # The kernels for CPUs hide their weights, but not their output for fixed inputs.
        names = ("input_size_per_partition", "input_size", "embedding_dim")
        width = next(getattr(module, name) for name in names if hasattr(module, name))
        inputs = torch.randn(16, width, generator=torch.Generator().manual_seed(0))
        yield module.cpu_linear(inputs.to(module.weight.dtype), module.weight, None)


def holds_experts(module: torch.nn.Module) -> bool:
    return type(module).__module__.startswith("vllm.model_executor.layers.fused_moe")


def repeated_heads(config: VllmConfig) -> dict[int, int]:
    """How many ranks repeat the KV heads of each attention layer, by the layer's `id`.

    The projection beside the layer tells. The model's config would not do, since layers and
    drafters can have head counts of their own.
    """
    replicas, attention, projection = {}, get("Attention"), get("QKVParallelLinear")
    for module in (module for model in models_of(config) for module in model.modules()):
        children = list(module.children())
        unwrapped = [getattr(child, "base_layer", child) for child in children]  # LoRA wraps them.
        found = [child for child in unwrapped if type(child) is projection]
        for child in children if len(found) == 1 else ():
            if isinstance(child, attention):
                replicas[id(child)] = found[0].num_kv_head_replicas
    return replicas


def floats_in_page(spec: Any, layer: Any, page: torch.Tensor) -> tuple[int, int, Any]:
    """The start, length and dtype of the bytes in a layer's page that a NaN would reach.

    Packed formats, which mix numbers and scales, give a dtype that is not a float's.
    """
    if hasattr(spec, "shapes"):  # The states follow one another, and the largest is recurrent.
        pairs = zip(spec.shapes, spec.dtypes, strict=True)
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in pairs]
        largest = sizes.index(max(sizes))
        return sum(sizes[:largest]), sizes[largest], spec.dtypes[largest]
    names = {getattr(layer, "kv_cache_dtype", ""), getattr(spec, "cache_dtype_str", None)} - {None}
    is_packed = spec.state_content_bytes is not None or spec.tokens_per_state != 1
    if page.itemsize > 1 or is_packed or not names <= {"fp8", "fp8_e4m3", "fp8_e5m2"}:
        return 0, page.nbytes, page.dtype
    dtype = str(get("current_platform").fp8_dtype())  # vLLM keeps 8-bit floats as bytes.
    if "fp8_e5m2" in names:
        dtype = "float8_e5m2fnuz" if dtype.endswith("fnuz") else "float8_e5m2"
    return 0, page.nbytes, dtype


# Cache groups


@dataclass(frozen=True)
class CacheGroup:
    """vLLM's description of a set of layers that share one block table."""

    #: The name of the class that decides which blocks are kept: a spec, or from 0.35 a manager.
    kind: str
    #: The tokens in one rank's block, and in a block over all ranks of decode context parallelism.
    block_size: int
    block_tokens: int
    #: The spec of each layer in this process. A pipeline stage may have none.
    layers: dict[str, Any]
    #: The distinct specs of the layers in all stages.
    specs: list[Any]
    #: How many tokens a sliding window keeps, or 0 if there is none.
    retained_tokens: int
    #: False for a group that vLLM rebuilds after a hit, which is neither saved nor loaded.
    stored: bool
    transferable: bool
    #: A step of a prefill may end only at a multiple of this.
    step_alignment: int


def cache_groups(config: VllmConfig, kv_config: KVCacheConfig) -> list[CacheGroup]:
    own = kv_config.kv_cache_groups
    whole = kv_config.global_kv_cache_groups if version() >= (0, 36) else own
    dcp = config.parallel_config.decode_context_parallel_size
    return [_cache_group(*pair, dcp) for pair in zip(own, whole, strict=True)]


def _cache_group(group: Any, whole: Any, dcp: int) -> CacheGroup:
    if version() >= (0, 35):
        layers, policy, kind = group.kv_cache_specs, whole, whole.manager_cls
        specs = whole.kv_cache_specs.values() if version() >= (0, 36) else whole.distinct_specs
        retained, params = whole.sliding_window_reach, whole.manager_config.params
    else:
        by_layer = getattr(group.kv_cache_spec, "kv_cache_specs", {})
        layers = {name: by_layer.get(name, group.kv_cache_spec) for name in group.layer_names}
        specs = list(by_layer.values()) or [group.kv_cache_spec]
        policy, kind = specs[0], type(specs[0])
        retained, params = getattr(policy, "num_retained_tokens", 0), None
    return CacheGroup(
        kind.__name__,
        policy.block_size,
        policy.block_size * (dcp if policy.dcp_sharded else 1),
        layers,
        list(specs),
        retained,
        stored=policy.prefix_cacheable,
        transferable=group.enable_kv_transfer and not group.host_resident,
        step_alignment=getattr(params, "prefill_chunk_alignment", 1),
    )


def state_is_exact(config: VllmConfig, group: CacheGroup) -> bool:
    """Whether a step may end at any token, and then leaves a recurrent state in its block."""
    is_lazy = config.cache_config.use_replayssm or config.cache_config.use_kda_recoverssm
    return not is_lazy and group.step_alignment == 1 and config.num_prefill_lookahead_tokens <= 1


def exported_states(output: Any) -> dict[int, dict[str, tuple[int, int]]]:
    """By group and request, the block outside the block table that this step writes a state to."""
    return (output.mamba_prefill_checkpoints if version() >= (0, 36) else None) or {}
