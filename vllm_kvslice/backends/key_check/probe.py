"""This module measures the noise that a format adds to each layer's scores, on one short prompt.

The prompt is random tokens, so no tokenizer is needed. The weights decide how large the keys are,
and real text gives nearly the same figures. No cache exists yet, so this module attends by itself.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from vllm.distributed import get_pp_group
from vllm.model_executor.layers.attention import Attention
from vllm.v1.attention.backend import AttentionType

from vllm_kvslice.backends.compact import CompactImpl
from vllm_kvslice.backends.key_check import cache_owner
from vllm_kvslice.formats import COMPACT, INT4
from vllm_kvslice.ops import compact, int4

_TOKENS = 128


def score_variances(runner: Any) -> dict[str, float]:
    """Return the variance that its format adds to the scores, for each of this rank's layers.

    A draft model is not judged, since the target model verifies all that it proposes.
    """
    model, attention = runner.get_model(), _PlainAttention()
    device, config = runner.device, runner.vllm_config
    tokens = min(
        _TOKENS, config.scheduler_config.max_num_batched_tokens, config.model_config.max_model_len
    )
    with ExitStack() as stack:

        def replace(target: Any, name: str, value: Any) -> None:
            stack.enter_context(mock.patch.object(target, name, value, create=True))

        for module in model.modules():
            if "do_not_compile" in vars(module):  # A graph traced now would serve real requests.
                replace(module, "do_not_compile", True)
            if isinstance(module, Attention) and module.attn_type == AttentionType.DECODER:
                replace(module.impl, "forward", attention.forward)
        replace(model, "forward", partial(_forward_as_one_prompt, model.forward))
        replace(runner, "speculator", None)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        torch.manual_seed(0)  # Every start must come to the same verdicts.
        runner._dummy_run(tokens, skip_attn=True, is_profile=True, randomize_inputs=True)
    return {name: float(variance) for name, variance in attention.variances.items()}


def _forward_as_one_prompt(forward: Callable[..., Any], **inputs: Any) -> Any:
    """Run `forward` with consecutive positions, and pass activations between pipeline stages.

    vLLM's dummy run does neither: every position is 0, and no stage receives the previous one's
    output.
    """
    stages, positions = get_pp_group(), inputs["positions"]
    in_order = torch.arange(positions.shape[-1], device=positions.device)
    inputs["positions"] = torch.zeros_like(positions) + in_order
    if not stages.is_first_rank:
        for name, tensor in stages.recv_object(stages.rank_in_group - 1).items():
            inputs["intermediate_tensors"][name].copy_(tensor)
    with _ZeroedMemory():
        output = forward(**inputs)
    if not stages.is_last_rank:
        stages.send_object({name: x.cpu() for name, x in output.items()}, stages.rank_in_group + 1)
    return output


class _ZeroedMemory(TorchFunctionMode):
    """Without a cache, state-space layers leave their output unwritten, which could hold NaN."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function in (torch.empty, torch.empty_like, Tensor.new_empty):
            result.untyped_storage().fill_(0)
        return result


class _PlainAttention:
    """This stands in for every layer's impl, and attends to the unrounded keys of the prompt."""

    def __init__(self) -> None:
        self.caches: dict[str, tuple[Tensor, Tensor]] = {}
        self.variances: dict[str, Tensor] = {}

    def forward(
        self,
        layer: Any,
        query: Tensor,  # [T, H, D]
        key: Tensor,  # [T, Hkv, D]
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        **others: Any,
    ) -> Tensor:
        key, value = self.caches.setdefault(cache_owner(layer), (key, value))
        impl, tokens = layer.impl, len(query)
        queries = query.float().unflatten(1, (layer.num_kv_heads, -1)) * impl.scale
        scores = torch.einsum("qhgd,khd->hgqk", queries, key.float())
        scores += scores.new_full((tokens, tokens), -torch.inf).triu(1)
        total = scores.logsumexp(-1, keepdim=True)
        if (sinks := getattr(impl, "sinks", None)) is not None:
            total = total.logaddexp(sinks.float().view(layer.num_kv_heads, -1, 1, 1))
        weights = (scores - total).exp()
        if isinstance(impl, CompactImpl):
            # The rotation spreads a key's error evenly over its channels, so the variance of a
            # score is the query's squared norm times the key's mean squared error. A key counts
            # as much as the query attends to it.
            errors = _mean_squared_errors(layer.kv_cache_dtype, key)
            by_row = torch.einsum("hgqk,kh->qhg", weights, errors) * queries.square().sum(-1)
            self.variances[layer.layer_name] = by_row.mean()
        return output.copy_(torch.einsum("hgqk,khd->qhgd", weights, value.float()).flatten(1, 2))


def _mean_squared_errors(name: str, key: Tensor) -> Tensor:
    """Return, as [T, Hkv], how far each key moves when the format stores it."""
    tokens, heads, size = key.shape
    tile = COMPACT[name].tile_tokens
    cache = compact.zeros(name, -(-tokens // tile), tile, heads, size, device=key.device)
    slots = torch.arange(len(cache) * tile, device=key.device)
    if name == INT4.name:
        # Most of a long request's tiles lie around their mean key, and hold no attention sink.
        others = key[(slots % tokens).clamp(min=min(1, tokens - 1))]
        int4.write(others, others, cache, slots, start=tile)
    else:
        compact.write(COMPACT[name], key, key, cache, slots[:tokens])
    stored, _ = compact.read(COMPACT[name], cache, slots[:tokens], size)
    if name == INT4.name:
        stored[0] = key[0]  # The first tile takes this key as its centre.
    return (stored - key).square().mean(-1)
