"""This module holds every use of vLLM's private names by the CPU platform."""

import inspect
import sys
from functools import partial
from importlib import import_module
from typing import Any, NoReturn

import torch

from vllm_kvslice.backends.cpu import runner_ops

# Layers look these ops up when they are built, but never call them while custom ops are off.
ACTIVATIONS = (
    "gelu_and_mul",
    "gelu_fast",
    "gelu_new",
    "gelu_quick",
    "gelu_tanh_and_mul",
    "silu_and_mul",
)


def _not_compiled(*_args: object) -> NoReturn:
    raise NotImplementedError("The CPU platform has none of vLLM's compiled activations.")


def provide_operators() -> None:
    """Put PyTorch functions where vLLM looks for its compiled CPU extension."""
    for name, operator in inspect.getmembers(runner_ops, inspect.isfunction):
        if not name.startswith("_"):
            setattr(torch.ops._C, name, operator)
    for name in ACTIVATIONS:
        setattr(torch.ops._C, name, _not_compiled)


def hide_triton() -> None:
    """Keep vLLM from launching Triton kernels on CPU tensors.

    vLLM treats Triton as usable if the host has a GPU, or if CUDA_VISIBLE_DEVICES is empty. Each
    module that imports `HAS_TRITON` has its own copy of the flag.
    """
    if not import_module("vllm.triton_utils").HAS_TRITON:
        return
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and "HAS_TRITON" in vars(module):
            vars(module)["HAS_TRITON"] = False


def sample_in_pytorch() -> None:
    """Use vLLM's PyTorch top-k and top-p. From 0.36, its CPU sampler calls C++ kernels."""
    sampler = vars(import_module("vllm.v1.sample.ops.topk_topp_sampler"))
    in_pytorch = partial(sampler["apply_top_k_top_p_pytorch"], allow_cpu_sync=True)
    sampler["apply_top_k_top_p_cpu"] = in_pytorch


def skip_warm_up(worker: Any) -> None:
    """Drop the full-length forward pass that vLLM 0.26 makes before it sizes the cache."""
    worker.model_runner.warming_up_model = lambda: None
