"""This module reads a layer's precision and fp8 scales from its stock FusedSDPA module.

That module is never replaced, because Intel Neural Compressor (INC) finds it by class and path.
"""

from typing import Any

import torch

from vllm_kvslice.slicing.kernels.hpu import (
    Fp8FusedSdpaKernel,
    Fp8Scale,
    Fp8Scales,
    FusedSdpaKernel,
)

_INC_SCALES = ("scale_q", "scale_k", "scale_v", "scale_amax", "descale_amax", "scale_output")
_INC_OTHER_KERNELS = ("use_qdq", "fake_quant", "is_dynamic_quantization")
_INC_SERVING_MODES = ("QUANTIZE", "LOAD")


def is_calibrating(layer: torch.nn.Module) -> bool:
    """Return whether INC is measuring any part of the layer."""
    modes = (getattr(module, "quantization_mode", None) for module in layer.modules())
    return any(mode is not None and mode.name not in _INC_SERVING_MODES for mode in modes)


def precision_of(module: Any) -> str | None:
    """Return `bf16`, `fp8` or `fp8 (INC)`, or None if we cannot reproduce the module's result."""
    if all(hasattr(module, name) for name in _INC_SCALES):
        other = any(getattr(module, name, False) for name in _INC_OTHER_KERNELS)
        return None if other else "fp8 (INC)"
    return {"ModuleFusedSDPA": "bf16", "ModuleFP8FusedSDPA": "fp8"}.get(type(module).__name__)


def is_fp8(module: Any) -> bool:
    return precision_of(module) not in (None, "bf16")


def kernel_of(
    module: Any, device: torch.device, softmax_mode: str, **options: Any
) -> FusedSdpaKernel:
    """Return a tile kernel that matches `module`, with the module's current scales."""
    precision = precision_of(module)
    if precision is None:
        raise TypeError(f"cannot slice attention that runs through {type(module).__name__}")
    if precision == "bf16":
        return FusedSdpaKernel(softmax_mode, **options)

    def scalar(value: torch.Tensor | float) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            return value.detach().to(device, torch.float32)
        return torch.full((), value, dtype=torch.float32, device=device)

    # The same names mean opposite things: vllm-gaudi's `scale_q` quantises, INC's dequantises.
    if precision == "fp8":
        inputs = [
            Fp8Scale(scalar(module.scale_q), scalar(module.d_scale_q)),
            Fp8Scale(scalar(module.scale_k), scalar(module.d_scale_k)),
            Fp8Scale(scalar(module.scale_v), scalar(module.d_scale_v)),
        ]
    else:
        inverses = [scalar(scale) for scale in (module.scale_q, module.scale_k, module.scale_v)]
        inputs = [Fp8Scale(inverse.reciprocal(), inverse) for inverse in inverses]
    softmax = Fp8Scale(scalar(module.scale_amax), scalar(module.descale_amax))
    scales = Fp8Scales(inputs[0], inputs[1], inputs[2], softmax)
    return Fp8FusedSdpaKernel(scales, softmax_mode, **options)


def unsliced_kernel(module: Any, device: torch.device, softmax_mode: str) -> FusedSdpaKernel:
    """Return a kernel that matches an unsliced call of `module`, without its output scale.

    INC's module uses the op's default softmax for every requested mode except `fp32`.
    """
    kernel = kernel_of(module, device, softmax_mode)
    if precision_of(module) == "fp8 (INC)" and softmax_mode != "fp32":
        assert isinstance(kernel, Fp8FusedSdpaKernel)
        return kernel.in_default_mode()
    return kernel
