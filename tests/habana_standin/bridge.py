"""The modules of `habana_frameworks`, and an `hpu` device that is really the CPU."""

import sys
from contextlib import ExitStack, contextmanager, nullcontext
from enum import Enum
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from tests.habana_standin import ops


class FusedSDPA:
    @staticmethod
    def apply(
        query, key, value, mask, dropout, causal, scale, mode, recompute, valid_lens, side,
        dropout_mask=False, probabilities=False, window=(-1, -1), sinks=None, /,
    ):  # fmt: skip
        """The unsliced kernel. Right padding needs no `valid_lens` under causality."""
        ops.require(isinstance(mask, torch.Tensor | None), f"the mask is a {type(mask).__name__}")
        ops.require(not (causal and mask is not None), "causal takes no mask")
        ops.require(mode in ("fast", "fp32") and side == "right", "unknown mode or side")
        shape = None if mask is None else mask.shape
        if not torch.compiler.is_compiling():
            ops.card.calls.append(
                ops.Call(query.shape, key.shape, query.dtype, shape, causal, False)
            )
        if tuple(window) != (-1, -1):
            # Like causality, the window takes the query to start at the first key.
            outside = torch.full((query.shape[2], key.shape[2]), -torch.inf).tril(-window[0] - 1)
            mask = outside if mask is None else mask + outside
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        group = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        out, maximum, reciprocal = ops.softmax_parts(query, key, value, mask, scale, causal)
        if group > 1 and mask is not None and query.shape[2] >= ops.card.corrupts_unsliced_from:
            out[:, group:] = out[:, :-group].clone()
        if sinks is not None and not ops.card.ignores_sinks:
            out = out / (1 + reciprocal * (sinks.float().view(-1, 1, 1) - maximum).exp())
        return out.to(query.dtype)


def fp8_fused_sdpa(query, key, value, *, attn_mask, is_causal, scale, softmax_mode, **scales):
    inputs = [
        x.float() * scales[f"d_scale_{name}"]
        for x, name in zip((query, key, value), "qkv", strict=True)
    ]
    rest = (attn_mask, 0.0, is_causal, scale, softmax_mode, True, None, "right")
    return (FusedSDPA.apply(*inputs, *rest).bfloat16(),)


class FusedRMSNorm:
    @staticmethod
    def apply(x, weight, epsilon):
        return torch.rms_norm(x.float(), x.shape[-1:], weight.float(), epsilon).to(x.dtype)


RotaryPosEmbeddingMode = Enum("RotaryPosEmbeddingMode", "BLOCKWISE PAIRWISE")


def apply_rotary_pos_emb(x, cos, sin, positions, offset, mode):
    if mode is RotaryPosEmbeddingMode.BLOCKWISE:
        first, second = x.chunk(2, -1)
        turned = torch.cat((-second, first), -1)
    else:
        turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    return (x.float() * cos + turned.float() * sin).to(x.dtype)


def _on_cpu(value):
    is_hpu = isinstance(value, str | torch.device) and str(value).split(":")[0] == "hpu"
    return torch.device("cpu") if is_hpu else value


class HpuIsCpu(TorchFunctionMode):
    """Also reads index -1, vllm-gaudi's padding, as the last element, as the card does."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        kwargs = {key: _on_cpu(value) for key, value in (kwargs or {}).items()}
        if name == "to":
            args = [_on_cpu(value) for value in args]
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if name in ("index_select", "index_copy_", "index_reduce_") and len(args) > 2:
            args = [*args[:2], args[2] % args[0].shape[args[1]], *args[3:]]
            if name == "index_copy_" and args[0].dtype == ops.FP8:  # The CPU has no such kernel.
                args[0], args[3] = args[0].view(torch.uint8), args[3].view(torch.uint8)
                return func(*args).view(ops.FP8)
        elif name == "unflatten":
            func = torch.unflatten  # The method cannot be traced from inside a mode.
        elif name == "embedding":
            args = [args[0] % args[1].shape[0], *args[1:]]
        elif name in ("linear", "matmul") and args[0].dtype == torch.bfloat16:
            # Many CPUs multiply bfloat16 a hundred times slower than float32.
            wide = [x if x is None else x.float() for x in args]
            return func(*wide, **kwargs).bfloat16()
        return func(*args, **kwargs)


def _mark_step(*_):
    if not torch.compiler.is_compiling():
        ops.card.mark_steps += 1


def _nothing(*args, **kwargs):
    return None


class _AlwaysDone:
    """A stream or an event."""

    record = synchronize = wait_stream = _nothing


def _in_a_graph(module, **_):
    """Runs the module as it is, and takes the one argument that a graph adds."""
    forward = module.forward
    module.forward = lambda *args, bypass_hpu_graphs=False, **kwargs: forward(*args, **kwargs)
    return module


def _modules(lazy):
    device_types = SimpleNamespace(synDeviceGaudi=1, synDeviceGaudi2=2, synDeviceGaudi3=3)
    contents = {
        "": {"torch": torch},
        ".core": {"mark_step": _mark_step, "hpu_inference_set_env": _nothing},
        ".hpu": {
            "is_available": lambda: True,
            "get_device_name": lambda *_: "Gaudi stand-in",
            "synchronize": _nothing,
            "Stream": _AlwaysDone,
            "Event": _AlwaysDone,
            "current_stream": _AlwaysDone,
            "stream": nullcontext,
            "wrap_in_hpu_graph": _in_a_graph,
            "mem_get_info": lambda: (2**33, 2**33),
            "memory_allocated": lambda: 0,
            "max_memory_allocated": lambda: 0,
            "reset_peak_memory_stats": _nothing,
            "random": SimpleNamespace(manual_seed_all=_nothing),
        },
        ".utils": {},
        ".utils.internal": {"is_lazy": lambda: lazy},
        ".utils.experimental": {"synDeviceType": device_types, "_get_device_type": lambda: 3},
        ".internal": {},
        ".internal.bridge_config": {
            "env_setting": lambda *_: nullcontext(),
            "get_pt_compile_only_mode": lambda: False,
        },
        ".hpex": {},
        ".hpex.normalization": {"FusedRMSNorm": FusedRMSNorm},
        ".hpex.kernels": {
            "FusedSDPA": FusedSDPA,
            "fp8_fused_sdpa": fp8_fused_sdpa,
            "RotaryPosEmbeddingMode": RotaryPosEmbeddingMode,
            "apply_rotary_pos_emb": apply_rotary_pos_emb,
        },
        # For vllm-gaudi's own slicer, which the tests run as a control.
        ".hpex.kernels.FusedSDPA": {
            "is_gqa": lambda query, key: query.shape[1] != key.shape[1],
            "gqa_input_reshape_fwd": lambda query, key, value, mask: (
                query.unflatten(1, (key.shape[1], -1)),
                *(x.unsqueeze(2) for x in (key, value, mask)),
            ),
            "gqa_output_reshape": lambda x: x.flatten(1, 2),
        },
    }
    named = {"habana_frameworks": {}}
    named |= {f"habana_frameworks.torch{suffix}": names for suffix, names in contents.items()}
    modules = {}
    for name, attributes in named.items():
        modules[name] = module = ModuleType(name)
        vars(module).update(attributes, __spec__=ModuleSpec(name, None), __path__=[])
        parent, _, child = name.rpartition(".")
        if parent:
            vars(modules[parent]).setdefault(child, module)
    return modules


@contextmanager
def installed(lazy=False):
    """Make `habana_frameworks` importable and `hpu` a device, for the length of the block."""
    modules = _modules(lazy)
    with ExitStack() as stack:
        sys.modules.update(modules)
        stack.callback(lambda: [sys.modules.pop(name) for name in modules])
        hpu = modules["habana_frameworks.torch.hpu"]
        stack.enter_context(mock.patch.object(torch, "hpu", hpu, create=True))
        stack.enter_context(HpuIsCpu())
        yield
