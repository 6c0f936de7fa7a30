"""Builds a model's layers as an engine would, but with no weights, no device and no other rank."""

from collections.abc import Callable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch.fx.experimental import _config as fx_config
from torch.overrides import TorchFunctionMode

from vllm_kvslice.errors import UserError


@cache
def _parser() -> Any:
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise UserError(f"vllm serve would refuse these flags: {message}")

    parser = FlexibleArgumentParser(prog="vllm")
    serve = make_arg_parser(parser.add_subparsers().add_parser("serve"))
    parser.error = serve.error = refuse
    return parser


def configure(model: str, flags: Sequence[str]) -> Any:
    """The VllmConfig of `vllm serve MODEL FLAGS`."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.model_executor.models import registry
    from vllm.usage.usage_lib import UsageContext

    registry._run_in_subprocess = lambda work: work()  # A child would not have our platform.
    arguments = _parser().parse_args(["serve", model, *flags])
    arguments.model = model
    engine_arguments = AsyncEngineArgs.from_cli_args(arguments)
    return engine_arguments.create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER)


def build(config: Any) -> None:
    """Build the first tensor-parallel rank's share of every layer, whatever its pipeline stage."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    _be_the_first_rank(config.parallel_config)
    with (
        fx_config.patch(meta_nonzero_assume_all_nonzero=True),  # type: ignore[attr-defined]
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        torch.device("meta"),
        _WithoutData(),
    ):
        initialize_model(config)


def attention_layers(config: Any) -> list[Any]:
    """Those of a model that is built. Mamba and linear attention are not among them."""
    from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
    from vllm.model_executor.layers.mamba.abstract import MambaBase

    layers = config.compilation_config.static_forward_context.values()
    with_backend = [
        layer
        for layer in layers
        if isinstance(layer, AttentionLayerBase) and not isinstance(layer, MambaBase)
    ]
    # One with no `impl` is a helper such as an indexer, unless the model brings all its own layers.
    return [layer for layer in with_backend if hasattr(layer, "impl")] or with_backend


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
        setattr(parallel_state, name, _group(size))


def _group(size: int) -> SimpleNamespace:
    ranks = SimpleNamespace(rank=lambda: 0, size=lambda: size)
    return SimpleNamespace(
        world_size=size,
        rank=0,
        rank_in_group=0,
        local_rank=0,
        is_first_rank=True,
        is_last_rank=size == 1,
        device_group=ranks,
        cpu_group=ranks,
        device_communicator=None,
    )


class _WithoutData(TorchFunctionMode):
    """Some layers name the GPU for a buffer, or read a value that no backend depends on."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def moved(value: Any) -> Any:
            is_gpu = isinstance(value, str | torch.device) and str(value).startswith("cuda")
            return "meta" if is_gpu else value

        if function in (torch.Tensor.item, torch.Tensor.tolist) and args[0].is_meta:
            return function(torch.ones_like(args[0], device="cpu"))
        kwargs = {name: moved(value) for name, value in (kwargs or {}).items()}
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = "meta"
        return function(*map(moved, args), **kwargs)
