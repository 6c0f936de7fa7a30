"""A layer's FusedSDPA child, in the three forms that vllm-gaudi and INC give it."""

from enum import Enum

import torch

from tests.habana_standin.bridge import FusedSDPA

QuantMode = Enum("QuantMode", "QUANTIZE MEASURE SHAPE LOAD")
# What turns q, k and v into fp8. They differ, so that a swap or an inversion shows.
FACTORS = (20.0, 12.0, 48.0)


class ModuleFusedSDPA(torch.nn.Module):
    def forward(self, *arguments):
        *common, window, sinks = (*arguments, None, None)[:13]
        if common[3] is not None:
            common[5] = False  # A mask holds the causality.
        return FusedSDPA.apply(*common, False, False, window or (-1, -1), sinks)


class ModuleFP8FusedSDPA(torch.nn.Module):
    """vllm-gaudi's, for MLA: `scale_q` quantises."""

    def __init__(self):
        super().__init__()
        for name, factor in zip("qkv", FACTORS, strict=True):
            setattr(self, f"scale_{name}", torch.tensor(factor))
            setattr(self, f"d_scale_{name}", torch.tensor(1 / factor))
        self.scale_amax, self.descale_amax = torch.tensor(64.0), torch.tensor(1 / 64)


class PatchedModuleFusedSDPA(torch.nn.Module):
    """INC's: `scale_q` dequantises, and scales are tensors or, in its scalar format, floats."""

    def __init__(self, as_scale=torch.tensor, mode=QuantMode.QUANTIZE):
        super().__init__()
        self.quantization_mode, self.use_qdq = mode, False
        if mode in (QuantMode.QUANTIZE, QuantMode.LOAD):
            for name, factor in zip("qkv", FACTORS, strict=True):
                setattr(self, f"scale_{name}", as_scale(1 / factor))
            self.scale_amax, self.descale_amax = as_scale(64.0), as_scale(1 / 64)
            self.scale_output = as_scale(100.0)

    def forward(self, query, key, value, *rest):
        return FusedSDPA.apply(*quantized(query, key, value), *rest).bfloat16()


def quantized(*tensors):
    """q, k and v as the fp8 kernel sees them, in float32."""
    return [
        (tensor.float() * factor).clamp(-448, 448).to(torch.float8_e4m3fn).float() / factor
        for tensor, factor in zip(tensors, FACTORS, strict=True)
    ]
