"""This module counts one tensor-parallel rank's weights, as vLLM holds them after loading."""

from typing import Any

import torch

# An online method allocates the checkpoint's weights and quantizes them while they load. This maps
# a substring of the method's class name to the resulting bits per weight, scales included. The
# first match counts, so a requantization's target comes before its source.
_ONLINE_BITS = {
    "lutb": 3.125,
    "mxfp4": 4.25,
    "nvfp4": 4.5,
    "int4": 4.5,
    "mxfp8": 8.25,
    "fp8": 8,
    "int8": 8,
}


def describe(model: Any) -> tuple[dict[str, Any], list[str]]:
    """Return the sizes, and the quantization methods whose saving is unknown.

    The layers' figures leave out the embedding and the output head.
    """
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    seen: set[int] = set()  # Tied weights belong to several modules.
    total_bytes = layer_bytes = layer_weights = expert_weights = fp8_weights = 0
    experts_used, unknown_methods = 1.0, set()
    for module in model.modules():
        own = [each for each in module.parameters(recurse=False) if id(each) not in seen]
        seen.update(map(id, own))
        method = getattr(module, "quant_method", None)
        count, size = sum(each.numel() for each in own), sum(each.nbytes for each in own)
        is_table = isinstance(module, VocabParallelEmbedding)
        # Quantized checkpoints pack several weights into an element, so the shape gives the count.
        if own and method and (moe := getattr(module, "moe_config", None)):
            matrices = moe.num_local_experts * (3 if moe.is_act_and_mul else 2)
            count = matrices * moe.hidden_dim * moe.intermediate_size_per_partition
            expert_weights += count
            experts_used = moe.experts_per_token / moe.num_experts
        elif own and method and hasattr(module, "input_size"):
            inputs = getattr(module, "input_size_per_partition", module.input_size)
            count = inputs * getattr(module, "output_size_per_partition", module.output_size)
        is_fp8 = sum(each.numel() for each in own if each.dtype == torch.float8_e4m3fn) > count / 2
        if own and (name := _online_method(method)):
            is_fp8 = name.startswith(("Fp8Per", "Fp8Ptpc"))
            if bits := next((b for part, b in _ONLINE_BITS.items() if part in name.lower()), None):
                size = int(count * bits / 8)
            else:
                unknown_methods.add(name)
        total_bytes += size
        if not is_table:
            layer_bytes, layer_weights = layer_bytes + size, layer_weights + count
            fp8_weights += count * is_fp8
    return {
        "weight_bytes": total_bytes,
        "layer_weights": layer_weights,
        "layer_weight_bytes": layer_bytes,
        "expert_share": expert_weights / layer_weights,
        "fp8_share": fp8_weights / layer_weights,
        "experts_used": experts_used,  # the share of a layer's experts that one token goes to
    }, sorted(unknown_methods)


def _online_method(method: Any) -> str | None:
    """Return the name of a method's class if it shrinks the weights that it has allocated."""
    method = getattr(method, "quant_method", method)  # An input rotation wraps the real method.
    name = type(method).__name__
    return name if getattr(method, "uses_meta_device", False) or "TorchAO" in name else None
