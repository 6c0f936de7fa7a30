"""Steps through our builder and vLLM's layers on the CPU. Only FlashAttention is a stand-in."""

import os
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import fa_utils, flash_attn

from tests.backends.cuda.layers import KV_HEADS, attention, building
from vllm_kvslice import log, metrics, settings
from vllm_kvslice.backends.cuda.flash import KVSliceFlashBuilder
from vllm_kvslice.backends.cuda.private import scales

BLOCK, BLOCKS_A_ROW = 16, 72
FAST = {settings.FAST: "1", settings.SLICE_THRESHOLD: "64", settings.SLICE_CHUNK_SIZE: "1024"}
# Query lengths and sequence lengths.
MIXED = [1, 60, 12, 40], [150, 1055, 90, 70]  # a decode, then long, short and long prefills
DECODES = [1, 1, 1, 0], [150, 1, 90, 0]  # The last pads the batch for a CUDA graph.


def exact(q, k, v, scale, causal=True, window=None, softcap=0):
    """Attention over [tokens, heads, size] in float32, and its log-sum-exp."""
    keys, values = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), keys) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    if causal:
        scores.masked_fill_((behind < 0) | (behind >= (window or len(k))), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values), scores.logsumexp(-1)


def flash_attention(q, k, v, out, softmax_scale, causal, softcap, block_table=None, **more):
    q, k, v = (
        x.float() * (1 if (scale := more.get(f"{n}_descale")) is None else scale[0, 0])
        for n, x in zip("qkv", (q, k, v), strict=True)
    )
    if block_table is None:
        result, lse = exact(q, k, v, softmax_scale, causal, softcap=softcap)
        return result.bfloat16() if out is None else out.copy_(result), lse
    starts, lengths = more["cu_seqlens_q"].tolist(), more["seqused_k"].tolist()
    window = more["window_size"][0] + 1
    if (made_for := more["scheduler_metadata"]) is not None:
        assert made_for.tolist() == [window, *lengths]
    for row, length in enumerate(lengths):
        rows = slice(starts[row], starts[row + 1])
        assert length <= more["max_seqlen_k"] and len(q[rows]) <= more["max_seqlen_q"]
        keys, values = (x[block_table[row]].flatten(0, 1)[:length] for x in (k, v))
        out[rows] = exact(q[rows], keys, values, softmax_scale, causal, window, softcap)[0]


def schedule(cache_seqlens, window_size, **_):
    """It says what it was made for, so that the stand-in can refuse a wrong one."""
    return torch.tensor([window_size[0] + 1, *cache_seqlens.tolist()], dtype=torch.int32)


@contextmanager
def engine(*layers, environ=FAST, change=None, builder=KVSliceFlashBuilder, flash_version=3):
    """One cache group with a layer for each set of options. `change` may alter any of it."""
    said = []
    with (
        mock.patch.dict(os.environ, environ),
        mock.patch.multiple(
            log, info_once=said.append, warning_once=said.append, _has_sliced=False
        ),
        mock.patch.object(fa_utils, "flash_attn_varlen_func", flash_attention, create=True),
        mock.patch.multiple(
            flash_attn,
            create=True,
            flash_attn_varlen_func=flash_attention,
            get_scheduler_metadata=(schedules := mock.Mock(side_effect=schedule)),
        ),
        building(flash_version) as config,
    ):
        built = [attention(name=f"layers.{i}", **each) for i, each in enumerate(layers or [{}])]
        config.model_config = mock.MagicMock(
            max_model_len=BLOCK * BLOCKS_A_ROW, is_mm_prefix_lm=False, rswa_window=None
        )
        config.scheduler_config.max_num_batched_tokens = 128
        config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
        config.compilation_config.max_cudagraph_capture_size = 512
        config.kernel_config.enable_jit_warmup = False
        if change:
            change(config, built[0])
        window = max(layer.sliding_window or 0 for layer in built) or None
        spec = mock.MagicMock(dcp_sharded=False, sliding_window=window, block_size=BLOCK)
        made = builder(spec, [layer.layer_name for layer in built], config, torch.device("cpu"))
        yield SimpleNamespace(builder=made, layers=built, said=said, schedules=schedules)


def batch(queries, lengths, padding=0, **more):
    starts, lengths = torch.tensor([0, *queries]).cumsum(0).int(), torch.tensor(lengths).int()
    blocks = torch.randperm(BLOCKS_A_ROW * len(queries), generator=torch.manual_seed(0))
    fields = {
        "query_start_loc": starts,
        "query_start_loc_cpu": starts,
        "seq_lens": lengths,
        "seq_lens_cpu_upper_bound": lengths,
        "num_reqs": len(queries),
        "num_actual_tokens": sum(queries) + padding,
        "max_query_len": max(queries),
        "max_seq_len": int(lengths.max()),
        "block_table_tensor": blocks.int().view(-1, BLOCKS_A_ROW),
        "slot_mapping": torch.arange(sum(queries)),
    }
    return CommonAttentionMetadata(**fields | more)


def build(running, common, prefix=0):
    """A step of real requests: its metadata, and its tokens by path or by the reason for stock."""
    counted = Counter()

    def add(name, amount, **labels):
        counted[labels.get("reason") or labels.get("path") or labels["kind"]] += amount

    with (
        mock.patch.object(metrics, "_files", lambda pid: SimpleNamespace(add=add)),
        metrics.step(int(common.query_start_loc_cpu[-1]), "unreported"),
    ):
        metadata = running.builder.build(prefix, common)
    return metadata, dict(counted)


def paths_of(metadata, layer):
    """The planner's name for each of a layer's segments."""
    segments = getattr(metadata, "segments", {}).get(layer.impl.route(layer), [(None, 0, 0)])
    return [
        type(p).__name__.removesuffix("Planner").lower() if p else "stock" for p, *_ in segments
    ]


def assert_attends_rightly(layer, metadata, common):
    impl, fp8 = layer.impl, layer.impl.kv_cache_dtype == "fp8"
    dtype = torch.float8_e4m3fn if fp8 else torch.bfloat16
    q, k, v = (0.5, 3, 0.25) if fp8 else (1, 1, 1)
    for tensor, value in zip(scales(layer), (q, k, v), strict=True):
        tensor.fill_(value)
    layer._q_scale_float, layer._k_scale_float, layer._v_scale_float = q, k, v
    table, starts = common.block_table_tensor, common.query_start_loc.tolist()
    torch.manual_seed(0)
    query = (torch.randn(starts[-1] + 4, impl.head_size, impl.num_heads) * 2).to(dtype).mT
    cache = torch.randn(table.numel(), KV_HEADS, BLOCK, 2 * impl.head_size).to(dtype)
    out = torch.zeros(query.shape, dtype=torch.bfloat16)
    impl.forward(layer, query, None, None, cache.view(torch.uint8) if fp8 else cache, metadata, out)
    expected = torch.zeros(query.shape, dtype=torch.float32)
    for row, length in enumerate(common.seq_lens.tolist()):
        rows = slice(starts[row], starts[row + 1])
        tokens = cache.float()[table[row]].transpose(1, 2).flatten(0, 1)[:length]
        keys, values = tokens.chunk(2, -1)
        expected[rows] = exact(
            *(query[rows].float() * q, keys * k, values * v, impl.scale),
            window=layer.sliding_window,
            softcap=impl.logits_soft_cap,
        )[0]
    torch.testing.assert_close(out.float(), expected, rtol=0.01, atol=0.01)
