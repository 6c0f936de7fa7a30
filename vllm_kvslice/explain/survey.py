"""This module builds a model's layers as an engine would, without weights, a GPU or other ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import signature
from types import SimpleNamespace
from typing import Any
from unittest import mock
from weakref import WeakSet

import torch
from torch.fx.experimental import _config as fx_config
from torch.overrides import TorchFunctionMode

from vllm_kvslice import formats
from vllm_kvslice.errors import UserError

_draft_layers: WeakSet[Any] = WeakSet()


def build(config: Any) -> Any:
    """Build the first tensor-parallel rank's share of every layer, whatever its pipeline stage."""
    from vllm.v1.worker import workspace

    _be_the_first_rank(config.parallel_config)
    workspace.reset_workspace_manager()
    workspace.init_workspace_manager(torch.device("meta"), 1 + config.parallel_config.enable_dbo)
    with _without_weights(config):
        return _load(config, config.model_config)


def settle_cache(config: Any) -> list[str]:
    """Settle the block size once all layers are built, and return start-up's warnings about it."""
    from vllm.platforms import current_platform

    with _without_weights(config):
        current_platform.update_block_size_for_backend(config)
    dtypes = {getattr(layer, "kv_cache_dtype", None) for layer in layers_with_a_backend(config)}
    if not current_platform.is_cuda() or dtypes.isdisjoint(formats.COMPACT):
        return []
    from vllm_kvslice.backends.cuda import paging

    return [f"{text[0].upper()}{text[1:]}." for text in paging.warnings]


def build_draft(config: Any, target: Any) -> None:
    """Have vLLM's speculator add the draft model's layers, if there is a draft model."""
    draft = getattr(config.speculative_config, "draft_model_config", None)
    if draft is None or draft is config.model_config:  # N-gram speculation has no model.
        return
    layers = config.compilation_config.static_forward_context
    target_layers = set(layers)
    try:
        with _without_weights(config):
            _load_draft(config, target)
    except BaseException:
        for name in layers.keys() - target_layers:  # A half-built layer would get wrong verdicts.
            del layers[name]
        raise
    _draft_layers.update(layers[name] for name in layers.keys() - target_layers)


def is_draft(layer: Any) -> bool:
    return layer in _draft_layers


def _load_draft(config: Any, target: Any) -> None:
    from vllm.v1.worker.gpu.spec_decode import init_speculator

    device, speculation = torch.device("meta"), config.speculative_config
    is_on_old_runner = not getattr(config, "use_v2_model_runner", True)
    if is_on_old_runner and speculation.method == "draft_model":
        from vllm.v1.spec_decode.draft_model import DraftModelProposer

        DraftModelProposer(config, device).load_model(target)
    elif not is_on_old_runner or speculation.use_eagle():  # Medusa's heads, say, do not attend.
        # Only the speculators that have no model read the requests' state.
        states = [None] if "req_states" in signature(init_speculator).parameters else []
        init_speculator(config, device, *states).load_model(target)


@contextmanager
def _without_weights(config: Any) -> Iterator[None]:
    from vllm.config import set_current_vllm_config
    from vllm.model_executor import model_loader

    with (
        mock.patch.object(
            model_loader, "get_model_loader", lambda _: SimpleNamespace(load_model=_load)
        ),
        fx_config.patch(meta_nonzero_assume_all_nonzero=True),  # type: ignore[attr-defined]
        set_current_vllm_config(config),
        torch.device("meta"),
        _WithoutData(),
    ):
        yield


def _load(vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    with set_default_torch_dtype(model_config.dtype):
        model = initialize_model(vllm_config, model_config=model_config, prefix=prefix)
    # vLLM calls this hook after loading, and it may set fields that a verdict depends on.
    for layer in model.modules():
        if isinstance(layer, Attention):
            finish = layer.process_weights_after_loading
            finish(*[model_config.dtype] * len(signature(finish).parameters))
    return model.eval()


def layers_with_a_backend(config: Any) -> list[Any]:
    """Return the built model's attention, Mamba and linear-attention layers."""
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

    layers = config.compilation_config.static_forward_context.values()
    return [layer for layer in layers if isinstance(layer, AttentionLayerBase)]


def attention_layers(config: Any) -> list[Any]:
    """Return the layers that attend to a KV cache, without Mamba and linear attention."""
    from vllm.model_executor.layers.mamba.abstract import MambaBase

    with_backend = [x for x in layers_with_a_backend(config) if not isinstance(x, MambaBase)]
    # A layer without an `impl` is a helper such as an indexer, unless no layer at all has one.
    return [layer for layer in with_backend if hasattr(layer, "impl")] or with_backend


def mamba_states(config: Any) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """Return the shape and type of each state that a request has in Mamba or linear attention."""
    from vllm.model_executor.layers.mamba.abstract import MambaBase

    layers = [layer for layer in layers_with_a_backend(config) if isinstance(layer, MambaBase)]
    return [s for x in layers for s in zip(x.get_state_shape(), x.get_state_dtype(), strict=False)]


def require_kernels(config: Any) -> None:
    """Refuse a GPU that a model's own backend lacks. vLLM finds that out only in the first step."""
    from vllm.platforms import current_platform

    capability = current_platform.get_device_capability()
    for layer in attention_layers(config):
        backend = layer.get_attn_backend()
        if not backend.supports_compute_capability(capability):
            raise UserError(
                f"vLLM cannot run {config.model_config.model}: it needs {backend.get_name()}, "
                f"which does not support compute capability {capability.as_version_str()}"
            )


def _be_the_first_rank(parallel: Any) -> None:
    from vllm.distributed import parallel_state

    sizes = {
        **dict.fromkeys(("_TP", "_ETP", "_EP"), parallel.tensor_parallel_size),
        **dict.fromkeys(("_WORLD", "_PP", "_EPLB"), 1),
        "_DP": parallel.data_parallel_size,
        "_DCP": parallel.decode_context_parallel_size,
        "_PCP": parallel.prefill_context_parallel_size,
    }
    for name, size in sizes.items():
        setattr(parallel_state, name, _Group(size))


class _Ranks:
    """This replaces a torch process group. vLLM caches by group, so it must be hashable."""

    def __init__(self, size: int) -> None:
        self.rank, self.size = lambda: 0, lambda: size


class _Group:
    """This replaces vLLM's GroupCoordinator."""

    rank = rank_in_group = local_rank = 0
    is_first_rank = True
    device_communicator = None

    def __init__(self, size: int) -> None:
        self.world_size, self.is_last_rank = size, size == 1
        self.ranks = list(range(size))
        self.device_group = self.cpu_group = _Ranks(size)


class _WithoutData(TorchFunctionMode):
    """This mode puts CUDA tensors on the meta device, and reads any meta tensor's values as 1."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def moved(value: Any) -> Any:
            is_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
            return "meta" if is_gpu else value

        if function in (torch.Tensor.item, torch.Tensor.tolist) and args[0].is_meta:
            return function(torch.ones_like(args[0], device="cpu"))
        kwargs = {name: moved(value) for name, value in (kwargs or {}).items()}
        kwargs.pop("pin_memory", None)  # Pinned memory needs the driver.
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = "meta"
        return function(*map(moved, args), **kwargs)
