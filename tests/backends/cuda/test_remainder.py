"""What a divided step leaves over reaches FlashAttention just as vLLM would have passed it."""

from unittest import mock

import pytest
import torch
from vllm.v1.attention.backends import fa_utils, flash_attn

from tests.backends.cuda.layers import HEADS, KV_HEADS, SIZE
from tests.backends.cuda.steps import BLOCK, batch, build, calls_of, engine, paths_of
from vllm_kvslice.backends.cuda.adapters import flash

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("any_keys_are_enough", "no_prefill_joins")]
DIVIDED, PREFILLS = ([1, 3, 12, 15], [150, 40, 90, 15]), ([12, 15], [90, 15])
SINKS = torch.zeros(HEADS, dtype=torch.bfloat16)


def tensors(layer, common):
    """A query, a cache and an output."""
    is_fp8 = layer.kv_cache_dtype == "fp8"
    out = torch.zeros(common.num_actual_tokens, HEADS, SIZE, dtype=torch.bfloat16)
    shape = common.block_table_tensor.numel(), KV_HEADS, BLOCK, 2 * SIZE
    cache = torch.zeros(shape, dtype=torch.uint8 if is_fp8 else out.dtype)
    return out.to(torch.float8_e4m3fn if is_fp8 else out.dtype, copy=True), cache, out


def arguments(call):
    """Those that are set. Tensors are equal if they are the same view of the same memory."""
    return {
        name: (x.data_ptr(), x.dtype, x.shape, x.stride()) if torch.is_tensor(x) else x
        for name, x in call.kwargs.items()
        if x is not None
    }


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cache_dtype": "fp8"},
        {"per_layer_sliding_window": 20},
        {"logits_soft_cap": 2.0},
        {"sinks": SINKS},
    ],
    ids=lambda options: next(iter(options), "plain"),
)
def test_the_call_has_vllms_own_arguments(options):
    with (
        engine(options) as running,
        mock.patch.object(fa_utils, "flash_attn_varlen_func") as ours,
        mock.patch.object(flash_attn, "flash_attn_varlen_func") as vllms,
    ):
        metadata, _ = build(running, common := batch(*DIVIDED))
        (layer,) = running.layers
        query, cache, out = tensors(layer, common)
        layer.impl.forward(layer, query, None, None, cache, metadata, out)
        _, (tokens, rest) = calls_of(metadata, layer)
        flash_attn.FlashAttentionImpl.forward(
            layer.impl, layer, query[tokens], None, None, cache, rest, out[tokens]
        )
    (ours,), (vllms,) = (map(arguments, each.call_args_list) for each in (ours, vllms))
    if query.itemsize > 1:  # FlashAttention reads scales only for fp8.
        vllms = {name: x for name, x in vllms.items() if not name.endswith("descale")}
    assert ours == vllms


@pytest.mark.parametrize(
    ("step", "options", "set_up", "paths"),
    [
        (PREFILLS, {}, {"environ": {}}, ["stock"]),
        (DIVIDED, {"alibi_slopes": [1.0] * HEADS}, {}, ["stock"]),
        (DIVIDED, {}, {"flash_version": 2}, ["decode", "stock"]),
    ],
    ids=["no option", "a layer that no path accepts", "another FlashAttention"],
)
def test_anything_else_goes_through_vllm(step, options, set_up, paths):
    with (
        engine(options, {}, **set_up) as running,
        mock.patch.object(flash, "_call_flash_3") as direct,
        mock.patch.object(flash_attn.FlashAttentionImpl, "forward") as vllms,
    ):
        metadata, _ = build(running, common := batch(*step))
        layer = running.layers[0]
        query, cache, out = tensors(layer, common)
        layer.impl.forward(layer, query, None, None, cache, metadata, out)
    assert paths_of(metadata, layer) == paths
    assert (direct.call_count, vllms.call_count) == (0, 1)
