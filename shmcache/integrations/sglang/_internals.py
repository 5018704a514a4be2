"""Everything that we take from SGLang beyond its interfaces for storage backends and linkers.

`check` proves at start-up that all of it is still there. So that it can say what is missing, this
module imports nothing of SGLang until it is needed.
"""

from __future__ import annotations

import functools
import inspect
import pkgutil
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch

TESTED = "1.0.1"

_MANAGERS, _CACHE = "sglang.srt.managers", "sglang.srt.mem_cache"
#: The names that any process may need.
_SETTINGS = {
    "context": "sglang.srt.runtime_context",
    "namespace_of": "sglang.srt.arg_groups.arg_utils:namespace_of",
    "envs": "sglang.srt.environ:envs",
    "EnvField": "sglang.srt.environ:EnvField",
    "l3_page_span": f"{_CACHE}.hicache_storage:l3_page_span",
    "MHATokenToKVPoolHost": f"{_CACHE}.pool_host.mha:MHATokenToKVPoolHost",
}
#: The names that only a scheduler's process needs.
_SCHEDULING = {
    "Scheduler": f"{_MANAGERS}.scheduler:Scheduler",
    "Updater": f"{_MANAGERS}.scheduler_components.weight_updater:SchedulerWeightUpdaterManager",
    "Tree": f"{_CACHE}.unified_radix_cache:UnifiedRadixCache",
    "LinkerWrapper": f"{_CACHE}.unified_cache.unified_cache_linker:UnifiedCacheLinkerWrapper",
    "Buffer": f"{_CACHE}.buffer_mode.pipeline:BufferModePipeline",
    "Controller": f"{_CACHE}.hybrid_cache.hybrid_cache_controller:HybridCacheController",
    "PlainController": f"{_MANAGERS}.cache_controller:HiCacheController",
    "DecodeOffload": (
        "sglang.srt.disaggregation.decode_kvcache_offload_manager:DecodeKVCacheOffloadManager"
    ),
    "RadixKey": f"{_CACHE}.radix_cache:RadixKey",
    "page_hashes": f"{_CACHE}.utils:get_storage_hash_str",
    "MHATokenToKVPool": f"{_CACHE}.memory_pool:MHATokenToKVPool",
    "MLATokenToKVPool": f"{_CACHE}.memory_pool:MLATokenToKVPool",
    "all_gather": "sglang.srt.distributed.communication_op:control_request_all_gather_object",
}
#: The methods of `Updater` that leave the weights alone. Every other one counts as an update.
_READ_ONLY = (
    *("init_weights_update_group", "destroy_weights_update_group", "get_weights_by_name"),
    *("save_remote_model", "save_sharded_model"),
)
#: The attributes that we use or wrap of each of SGLang's classes.
_ATTRIBUTES = {
    "Scheduler": (
        "run_batch process_batch_result flush_cache get_new_batch_prefill _prefetch_kvcache "
        "_add_request_to_queue"
    ),
    "Updater": "begin_weight_update end_weight_update offload_tags _session",
    "Tree": "checkpoint_into_tree get_last_hash_value write_backup_storage",
    "Buffer": "finish_backup_ack",
    "Controller": "write_storage",
    "PlainController": "write_storage",
    "DecodeOffload": "_trigger_backup",
    "LinkerWrapper": "_offload_node",
    "RadixKey": "from_req",
}


class Uncached(Exception):
    """The server has to run without the pool. The message completes "because"."""


def get(name: str) -> Any:
    """Return one of the names that SGLang does not promise to keep."""
    path = (_SETTINGS | _SCHEDULING)[name]
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise Uncached(f"SGLang has no {path} ({error})") from None


def check(*, scheduling: bool) -> None:
    """Raise `Uncached` unless all is there that can be checked before the first request."""
    for name in _SETTINGS | (_SCHEDULING if scheduling else {}):
        found = get(name)
        if missing := [one for one in _ATTRIBUTES.get(name, "").split() if not hasattr(found, one)]:
            raise Uncached(f"SGLang's {name} has no {', '.join(missing)}")


def wrap(owner: str, method: str, wrapper: Callable[..., Any]) -> None:
    """Make a method of one of SGLang's classes call `wrapper(original, ...)`."""
    original = getattr(get(owner), method)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    setattr(get(owner), method, wrapped)


# The server's settings


class Launch(NamedTuple):
    """How the server was launched, whatever weights it has been given since."""

    model_path: str
    weight_version: str
    served_name: str
    revision: str | None
    download_dir: str | None
    reads_model_files: bool
    #: The path of each adapter in `--lora-paths`, by the id that SGLang's keys have for it.
    adapters: dict[str, str]
    #: The path and the revision of a draft model that has files of its own.
    draft: tuple[str, str | None] | None


def launch() -> Launch:
    context = get("context")
    model, spec, serving = context.get_model(), context.get_spec(), context.get_serving()
    path = model.model_path
    if any("model_path" in fields for _, fields in context.get_context().overrides_log()):
        path = context.get_server_args().model_path
    adapters = {}
    for adapter in context.get_lora().lora_paths or ():
        # Before SGLang has parsed them, they are strings of the form path or name=path.
        name = getattr(adapter, "lora_id", str(adapter))
        adapters[name] = getattr(adapter, "lora_path", name.split("=", 1)[-1])
    draft = spec.speculative_draft_model_path, spec.speculative_draft_model_revision
    is_elsewhere = model.load_format in ("dummy", "remote", "remote_instance")
    return Launch(
        path,
        serving.weight_version,
        serving.served_model_name or "",
        model.revision,
        model.download_dir,
        not is_elsewhere and model.weight_cache_mode == "off",
        adapters,
        None if draft[0] in (None, path) else draft,
    )


def arguments() -> Iterator[tuple[str, str, Callable[[], Any], Any]]:
    """Yield the group, the name, a reader and the default of each of the server's arguments."""
    import msgspec

    context = get("context")
    kind: Any = type(context.get_server_args())
    groups, read = get("namespace_of")(kind), context.get_context().config_leaf
    for field in _fields(kind):
        if group := groups.get(field.name):
            has_factory = field.default_factory is not msgspec.NODEFAULT
            default = field.default_factory() if has_factory else field.default
            yield group, field.name, functools.partial(read, field.name), default


@functools.cache
def _fields(kind: type) -> Any:
    import msgspec

    return msgspec.structs.fields(kind)  # This resolves hundreds of annotations, which is slow.


def variables() -> dict[str, Any]:
    """The environment variables that SGLang declares. Each has a `get()` and a `default`."""
    declared, kind = vars(type(get("envs"))), get("EnvField")
    return {name: field for name, field in declared.items() if isinstance(field, kind)}


class Ranks(NamedTuple):
    tp_rank: int
    tp_size: int
    #: The processes that hold a part of the weights.
    processes: int
    #: Whether this is the one process that speaks for its requests.
    is_first: bool


def ranks() -> Ranks:
    parallel = get("context").get_parallel()
    is_first = not (parallel.attn_tp_rank or parallel.attn_cp_rank or parallel.pp_rank)
    processes = parallel.tp_size * parallel.pp_size
    return Ranks(parallel.attn_tp_rank, parallel.attn_tp_size, processes, is_first)


def has_only_a_buffer() -> bool:
    return bool(get("context").get_memory().hicache_host_memory_mode == "buffer_only")


# The scheduler and its model


def is_in_scheduler() -> bool:
    return bool(get("context").get_context()._publish_role == "scheduler")


def calling_scheduler() -> Any:
    """The scheduler that is making a backend, which SGLang does not tell the backend."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    kind = get("Scheduler")
    for caller in list(callers):
        if isinstance(caller, kind):
            return caller
    raise Uncached("its scheduler cannot be found, so that its weights cannot be checked")


def has_started(scheduler: Any) -> bool:
    return hasattr(scheduler, "weight_updater")


def update_methods() -> list[str]:
    """The methods of `Updater` that handle a request which may change the weights."""
    methods = inspect.getmembers(get("Updater"), inspect.isfunction)
    handlers = (
        name for name, f in methods if [*inspect.signature(f).parameters][1:] == ["recv_req"]
    )
    return [name for name in handlers if name not in _READ_ONLY and not name.startswith("_")]


def is_updating(scheduler: Any) -> bool:
    """Whether a trainer may be writing the weights, or they have no memory."""
    updater = scheduler.weight_updater
    return updater._session is not None or "weights" in updater.offload_tags


def models_of(scheduler: Any) -> list[torch.nn.Module]:
    workers = filter(None, (scheduler.tp_worker, scheduler.draft_worker))
    return [runner.model for worker in workers for _, runner in worker.weight_update_runners()]


def hidden_weights(module: torch.nn.Module) -> list[torch.Tensor]:
    """The tensors that MLA derives from a projection's weights, and keeps in no parameter."""
    import torch

    derived = (vars(module).get(name) for name in ("w_kc", "w_vc"))
    return [tensor for tensor in derived if isinstance(tensor, torch.Tensor)]


def moves_experts(module: torch.nn.Module) -> bool:
    """Whether SGLang itself rewrites this module's parameters, to balance its experts."""
    is_balancing = get("context").get_context().config_leaf("enable_eplb")
    return bool(is_balancing) and type(module).__module__.startswith("sglang.srt.layers.moe")


def model_config(scheduler: Any) -> Any:
    return scheduler.model_config.hf_config.to_dict()


def longest_prompt(scheduler: Any) -> int:
    return int(min(scheduler.model_config.context_len, scheduler.max_total_num_tokens))


# Requests


class Admitted(NamedTuple):
    """A request whose hit is final."""

    tokens: Sequence[int]
    #: What keeps its KV apart from that of other requests with these tokens.
    salt: object
    #: The leading tokens that the server's own caches had, and those that we then supplied.
    local: int
    served: int
    page_size: int
    page_hashes: Callable[[], list[str]]
    tenant_salt: str | None


def admitted(scheduler: Any, batch: Any) -> Iterator[Admitted]:
    """Yield the requests for which this batch is the first."""
    page = scheduler.page_size
    for request in batch.reqs if batch.forward_mode.is_extend() else ():
        if not getattr(request, "shmcache_counted", False):
            request.shmcache_counted = True
            yield Admitted(
                request.origin_input_ids,
                (request.extra_key, request.cache_salt),
                request.cached_tokens_device + request.cached_tokens_host,
                request.cached_tokens_storage,
                page,
                functools.partial(_page_hashes, request, page),
                salts_of(request)[0],
            )


def prefill_tokens(batch: Any) -> int:
    return int(batch.extend_num_tokens or 0) if batch.forward_mode.is_extend() else 0


def _page_hashes(request: Any, page: int) -> list[str]:
    key = get("RadixKey").from_req(request, request.origin_input_ids).page_aligned(page)
    return list(get("page_hashes")(key, None, page_size=page))


# Tenants


def salts_of(request: Any) -> tuple[str | None, str | None]:
    """The salt that the client gave, and the one under which the tree files the request."""
    return request._user_cache_salt, request.cache_salt


def salt_of_node(tree: Any, node: Any) -> str | None:
    salt: str | None = tree.tree_core.prefetch_anchor_info(node)[1]
    return salt


def salt_in_buffer(pipeline: Any, ack: int) -> str | None:
    salt: str | None = pipeline.ongoing_write_through[ack].intent.snapshot.key.cache_salt
    return salt


def saved_hashes(
    controller: Any, indices: Any, tokens: Any, hash_value: Any = None, *_: Any, **named: Any
) -> list[str]:
    """The pages of a call of `write_storage`, in every pool."""
    others = (transfer.keys or () for transfer in named.get("extra_pools") or ())
    return [page for pages in (hash_value or (), *others) for page in pages]


# The linker


def parent_hash(wrapper: Any, node: Any) -> str | None:
    """The hash of the page before a node of the radix tree, which `offload` is not told."""
    parent = wrapper.cache.tree_core.collect_path_info([node])[0][-1].parent_id
    last: str | None = wrapper.cache.get_last_hash_value(parent)
    return last


class DevicePool(NamedTuple):
    pool: Any
    #: The keys and the values of each layer, or its latent. The first index is the page.
    layers: list[torch.Tensor]
    dtype: torch.dtype
    layer_count: int
    is_mla: bool


def device_pool(params: Any, components: Any) -> DevicePool:
    """Raises `ValueError`, which completes "does not support", unless it is plain dense or MLA."""
    pool, page = params.token_to_kv_pool_allocator.get_kvcache(), params.page_size
    leaf = get("context").get_context().config_leaf
    is_mla = type(pool) is get("MLATokenToKVPool")
    if others := sorted(one.name for one in components if one.name != "FULL"):
        raise ValueError(f"a model with {' and '.join(others)} state")
    if not is_mla and type(pool) is not get("MHATokenToKVPool"):
        raise ValueError(f"KV in a {type(pool).__name__}")
    if params.is_eagle or params.mtp_draft_device_pools or params.sidecar_draft_device_pools:
        raise ValueError("a draft model")
    if params.pp_size > 1 or params.attn_cp_size > 1 or leaf("dcp_size") > 1:
        raise ValueError("pipeline or context parallelism")
    for flag in ("enable_linker_mla_dedup", "enable_unified_memory"):
        if leaf(flag):
            raise ValueError("--" + flag.replace("_", "-"))
    if not is_mla and (pool.k_scale_buffer is not None or pool.post_capture_active):
        raise ValueError("KV that has scales of its own, or that grows after start-up")
    layers = list(pool.kv_buffer) if is_mla else [*pool.k_buffer, *pool.v_buffer]
    if is_mla or pool.kv_cache_layout == "nhd":
        layers = [layer[: len(layer) // page * page].unflatten(0, (-1, page)) for layer in layers]
    elif pool.kv_cache_layout != "hnd":
        raise ValueError(f"KV in the layout {pool.kv_cache_layout}")
    return DevicePool(pool, layers, pool.dtype, pool.layer_num, is_mla)
