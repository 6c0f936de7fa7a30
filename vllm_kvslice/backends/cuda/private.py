"""This module wraps vLLM's private names and release differences for the CUDA backend."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from copy import copy
from functools import cache
from hashlib import sha256
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from vllm import envs
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.platforms import current_platform
from vllm.v1.attention import selector
from vllm.v1.worker import startup_plan
from vllm.v1.worker.startup_plan import compute_plan_fingerprint

from vllm_kvslice import log
from vllm_kvslice.backends import vllm_release

# These fields of vLLM's CommonAttentionMetadata have an entry for each request.
PER_REQUEST_FIELDS = (
    *("block_table_tensor", "seq_lens", "seq_lens_cpu_upper_bound", "is_prefilling", "req_idx"),
    *("encoder_seq_lens", "encoder_seq_lens_cpu", "rswa_prefix_lens"),
    *("_seq_lens_cpu", "_num_computed_tokens_cpu"),
)
# CommonAttentionMetadata computes these fields from its others, and caches them.
CACHED_FIELDS = ("_num_computed_tokens_cache", "_token_to_req_indices_cache")


def scales(layer: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return an attention layer's fp8 scales for the query, the keys and the values."""
    return layer._q_scale, layer._k_scale, layer._v_scale


def layer_with_scale(scale: torch.Tensor) -> Any:
    """Return a stand-in for a layer, with the only fields that a backend's write reads."""
    return SimpleNamespace(_q_scale=scale, _k_scale=scale, _v_scale=scale)


def impls(layer: Any) -> tuple[Any, ...]:
    """Return a layer's impls. A composite has two: the first writes, and the last is causal."""
    impl: Any = getattr(layer, "impl", None)
    return impl.get_impl_variants() if hasattr(impl, "get_impl_variants") else (impl,)


def is_draft_layer(layer: Any) -> bool:
    """Return whether a draft model owns the layer. On older releases this is always False."""
    return getattr(layer, "is_draft_layer", False)


def extra_draft_slots(speculation: Any) -> int:
    """Return how many tokens a drafter adds to a query."""
    return getattr(speculation, "max_num_new_slots_for_drafting", 0)


def forward_pass() -> object:
    """Return an object that identifies the current forward pass. A draft model's has its own."""
    if not is_forward_context_available():
        return None
    # Holding the context itself would put the step's tensors into a reference cycle.
    return vars(get_forward_context()).setdefault("_kvslice_pass", object())


def objections(backend: Any, attn_selector_config: Any) -> list[str]:
    """Return vLLM's reasons why `backend` cannot serve a layer."""
    return backend.validate_configuration(
        device_capability=current_platform.get_device_capability(),
        **attn_selector_config._asdict(),
    )


def keys_and_values_first(backend: Any, kv_cache: torch.Tensor) -> torch.Tensor:
    """View a paged cache as [2, blocks, ...]. Newer releases allocate it as [blocks, 2, ...]."""
    return kv_cache if hasattr(backend, "get_kv_cache_shape") else kv_cache.transpose(0, 1)


def settle_cache_layout(config: Any, backend: Any) -> tuple[int, ...]:
    """Pick the cache layout as an engine would, and return its dimensions' order in memory."""
    from vllm.v1.attention.backends import utils

    if not hasattr(utils, "resolve_kv_cache_layout"):
        return backend.get_kv_cache_stride_order()
    names = [layout.name for layout in utils.get_supported_kv_cache_layouts([backend])]
    return utils.resolve_kv_cache_layout(config, [names]).layer_view_order


def cache_spec(layer: Any, config: Any) -> Any:
    """Return the spec of a layer's cache, which its metadata builder takes."""
    if hasattr(layer, "get_kv_cache_config"):
        return layer.get_kv_cache_config(config).spec
    return layer.get_kv_cache_spec(config)


def paged_window_is_exact() -> bool:
    """Return False before vLLM 0.32, whose paged kernels make a window one token too short."""
    return vllm_release() >= (0, 32, 0)


def without_group_window(metadata: Any) -> Any:
    """Return metadata that is right for a layer without a sliding window.

    vLLM 0.26 and 0.27 take the window from the layer's cache group. With the hybrid cache manager
    off, that group has layers with windows too. Without a window here, they use the layer's own.
    """
    window = getattr(metadata, "sliding_window", None)
    if window is None or window[0] < 0:
        return metadata
    log.warning_once(
        "this vLLM would give global layers the sliding window of others. The plugin does "
        "not, so its outputs differ from stock vLLM's"
    )
    own = copy(metadata)
    own.sliding_window = None
    return own


def has_breakable_graphs(config: Any) -> bool:
    """Return whether vLLM skips torch.compile, and uses CUDA graphs that break at attention."""
    setting = getattr(config.compilation_config, "use_breakable_cudagraph", None)
    return bool(envs.VLLM_USE_BREAKABLE_CUDAGRAPH if setting is None else setting)


def before_graph_split(rewrite: Callable[[torch.fx.GraphModule, list[str]], list[str]]) -> None:
    """Let `rewrite` change each traced model, and the ops that it is split at.

    vLLM's custom passes come too late. They see only the subgraphs, and none holds the write.
    """
    from vllm.compilation import backends

    split = backends.split_graph
    backends.split_graph = lambda graph, at: split(graph, rewrite(graph, at))


def after_loading(inspect: Callable[[Any], None]) -> None:
    """Call `inspect(config)` in each worker once its model is built, before it has a cache."""
    settle = current_platform.update_block_size_for_backend

    def inspect_and_settle(config: Any) -> None:
        inspect(config)
        # The backend depends on the model, so the next engine in this process must choose again.
        selector._cached_get_attn_backend.cache_clear()
        settle(config)

    current_platform.update_block_size_for_backend = inspect_and_settle


def around_warm_up(wrap: Callable[[Any], AbstractContextManager[None]]) -> None:
    """Run each worker's warm-up and graph capture within `wrap(config)`.

    By then the caches and the metadata builders exist. Every rank comes here once, together.
    """
    from vllm.v1.worker.worker_base import WorkerBase, WorkerWrapperBase

    name = WorkerBase.compile_or_warm_up_model.__name__

    def warm_up(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        with wrap(wrapper.worker.vllm_config):
            return getattr(wrapper.worker, name)(*args, **kwargs)

    setattr(WorkerWrapperBase, name, warm_up)


def extend_startup_plan_key(text: str) -> None:
    """Make `text` part of the key under which `VLLM_ENABLE_STARTUP_PLAN` saves a memory profile.

    vLLM's key holds no environment variable, so a profile that has not seen our workspaces would
    give their memory to the KV cache.
    """

    def fingerprint(*args: Any, **kwargs: Any) -> str:
        key = f"{compute_plan_fingerprint(*args, **kwargs)} {text}"
        return sha256(key.encode()).hexdigest()[:16]

    startup_plan.compute_plan_fingerprint = fingerprint


def layer_name(argument: Any) -> str:
    """Return the layer name in a traced call, which is a string or an opaque input of the graph."""
    if isinstance(argument, str):
        return argument
    opaque = argument.meta.get("example_value")
    return getattr(getattr(opaque, "real_obj", opaque), "value", "")


@cache
def rope_op() -> Any:
    """Return the op for RoPE. It takes (positions, query, key, head_size, cos_sin_cache, is_neox).

    Newer releases have one. Older ones get ours, which the compiler expands into vLLM's own code.
    """
    import_module("vllm.ir")
    if hasattr(torch.ops.vllm_ir, "rotary_embedding"):
        return torch.ops.vllm_ir.rotary_embedding
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

    static = RotaryEmbedding.forward_static

    def expand(positions: Any, query: Any, key: Any, size: int, table: Any, is_neox: bool) -> Any:
        return static(positions, query, key, size, table.shape[-1], table, is_neox)

    torch.library.define(
        "kvslice::rotary_embedding",
        "(Tensor positions, Tensor query, Tensor key, int head_size, Tensor cos_sin_cache, "
        "bool is_neox) -> (Tensor, Tensor)",
    )
    torch.library.impl("kvslice::rotary_embedding", "CompositeImplicitAutograd", expand)
    return torch.ops.kvslice.rotary_embedding


def trace_rope_as_one_op() -> None:
    """Make RoPE call `rope_op` on a release that has no such op of its own."""
    if hasattr(torch.ops.vllm_ir, "rotary_embedding"):
        return
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

    native, op = RotaryEmbedding.forward_native, rope_op()

    def forward_native(self: Any, positions: Any, query: Any, key: Any = None) -> Any:
        if key is None:
            return native(self, positions, query)
        table = self._match_cos_sin_cache_dtype(query)
        return op(positions, query, key, self.head_size, table, self.is_neox_style)

    RotaryEmbedding.forward_native = forward_native
