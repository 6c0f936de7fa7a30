"""Steps through our builders and vLLM's layers on the CPU. Their kernels are stand-ins."""

import os
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import fa_utils, flash_attn, triton_attn

from tests.backends.cuda.layers import KV_HEADS, attention, building
from vllm_kvslice import log, metrics, settings
from vllm_kvslice.backends import ranks
from vllm_kvslice.backends.cuda import prefill, private, speedcheck, startup
from vllm_kvslice.backends.cuda.adapters import support_of
from vllm_kvslice.backends.cuda.adapters.flash import KVSliceFlashBackend
from vllm_kvslice.backends.cuda.adapters.metadata import DividedStep, StockCall
from vllm_kvslice.backends.cuda.decode import DecodeCall
from vllm_kvslice.backends.cuda.prefill import PrefillCall

BLOCK, BLOCKS_A_ROW = 16, 72
FAST = {settings.FAST: "1", settings.PREFILL_THRESHOLD: "64", settings.PREFILL_CHUNK_SIZE: "1024"}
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
    dtype = torch.bfloat16 if q.itemsize == 1 else q.dtype
    q, k, v = (
        x.float() * (1 if (scale := more.get(f"{n}_descale")) is None else scale.max())
        for n, x in zip("qkv", (q, k, v), strict=True)
    )
    if block_table is None:  # The keys are those of one request, which is like one long page.
        first, length = more["cu_seqlens_k"].tolist()
        assert first == 0 and more["cu_seqlens_k"].dtype == torch.int32
        k, v, block_table, more["seqused_k"] = k[None], v[None], [[0]], torch.tensor([length])
    starts, lengths = more["cu_seqlens_q"].tolist(), more["seqused_k"].tolist()
    window = more["window_size"][0] + 1
    if (made_for := more.get("scheduler_metadata")) is not None:
        assert made_for.tolist() == [window, *lengths]
    out = torch.empty_like(q, dtype=dtype) if out is None else out
    lse = torch.empty(q.shape[1::-1], dtype=torch.float32)
    for row, length in enumerate(lengths):
        rows = slice(starts[row], starts[row + 1])
        assert length <= more["max_seqlen_k"] and len(q[rows]) <= more["max_seqlen_q"]
        keys, values = (x[block_table[row]].flatten(0, 1) for x in (k, v))
        assert values[: -(-length // v.shape[1]) * v.shape[1]].isfinite().all()  # whole pages
        seen = keys[:length], values[:length]
        out[rows], lse[:, rows] = exact(q[rows], *seen, softmax_scale, causal, window, softcap)
    return out, lse.nan_to_num(neginf=torch.inf)  # as version 2 marks a row without keys


def schedule(cache_seqlens, window_size, **_):
    """It says what it was made for, so that the stand-in can refuse a wrong one."""
    return torch.tensor([window_size[0] + 1, *cache_seqlens.tolist()], dtype=torch.int32)


@contextmanager
def engine(
    *layers,
    environ=FAST,
    change=None,
    backend=KVSliceFlashBackend,
    builder=None,
    flash_version=3,
    times=(10.0, 10.0),
    other_ranks=lambda own: [],
):
    """One cache group with a layer for each set of options, after its warm-up.

    `change` may alter any of it. `times` are the speed check's, ours first.
    """
    said, gauges = [], {}

    def publish(name, value, **labels):
        gauges[(name, *labels.values())] = value

    with (
        mock.patch.dict(os.environ, environ),
        mock.patch.multiple(
            log, info_once=said.append, warning_once=said.append, _has_sliced=False
        ),
        mock.patch.object(fa_utils, "flash_attn_varlen_func", flash_attention, create=True),
        mock.patch.object(prefill, "_flash_version", lambda: 3),
        mock.patch.object(triton_attn, "unified_attention", flash_attention),
        mock.patch.multiple(
            flash_attn,
            create=True,
            PIN_MEMORY=False,
            flash_attn_varlen_func=flash_attention,
            get_scheduler_metadata=(schedules := mock.Mock(side_effect=schedule)),
        ),
        building(flash_version) as config,
    ):
        built = [
            attention(name=f"layers.{i}", **{"backend": backend} | each)
            for i, each in enumerate(layers or [{}])
        ]
        _configure(config, built[0])
        if change:
            change(config, built[0])
        window = max(layer.sliding_window or 0 for layer in built) or None
        spec = mock.MagicMock(dcp_sharded=False, sliding_window=window, block_size=BLOCK)
        spec.num_kv_heads, spec.head_size = KV_HEADS, built[0].head_size
        names = [layer.layer_name for layer in built]
        made = (builder or backend.get_builder_cls())(spec, names, config, torch.device("cpu"))
        with (
            mock.patch.object(metrics, "_files", lambda pid: SimpleNamespace(set=publish)),
            mock.patch.object(speedcheck, "measure", lambda *_: _measured(times)),
            mock.patch.object(ranks, "gather", lambda _, own: [own, *other_ranks(own)]),
            startup.warm_up(config),
        ):
            pass
        yield SimpleNamespace(
            builder=made, layers=built, said=said, gauges=gauges, schedules=schedules, config=config
        )


def _configure(config, layer):
    config.model_config = mock.MagicMock(
        max_model_len=BLOCK * BLOCKS_A_ROW, is_mm_prefix_lm=False, rswa_window=None
    )
    config.model_config.get_num_kv_heads.return_value = KV_HEADS
    config.model_config.get_head_size.return_value = layer.head_size
    config.model_config.get_num_attention_heads.return_value = layer.num_heads
    config.scheduler_config.max_num_batched_tokens = 128
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    config.compilation_config.cudagraph_capture_sizes = [1, 512]
    config.compilation_config.max_cudagraph_capture_size = 512
    config.kernel_config.enable_jit_warmup = False


def _measured(times):
    if isinstance(times, Exception):
        raise times
    return dict(zip(("ours", "stock"), times, strict=True))


def setting(path, value):
    """A `change` that sets `config.some.field` or `layer.some.field`."""

    def change(config, layer):
        first, *middle, last = path.split(".")
        target = {"config": config, "layer": layer}[first]
        for name in middle:
            target = getattr(target, name)
        setattr(target, last, value)

    return change


def speculating(drafts, **more):
    drafting = SimpleNamespace(num_speculative_tokens=drafts, **more)
    return setting("config.speculative_config", drafting)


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
        if "path" in labels:  # The counts of keys come every few steps, whichever test runs then.
            counted[labels["reason"] or labels["path"]] += amount

    with (
        mock.patch.object(metrics, "_files", lambda pid: SimpleNamespace(add=add)),
        metrics.step(int(common.query_start_loc_cpu[-1]), "unreported"),
    ):
        metadata = running.builder.build(prefix, common)
    return metadata, dict(counted)


def routed_by(running, layer=0):
    """The verdicts on a layer, after all that start-up has found."""
    return running.builder.verdicts_on(running.layers[layer])


def calls_of(metadata, layer):
    return metadata.calls[support_of(layer).kind]


def paths_of(metadata, layer):
    """Who makes each of a layer's calls."""
    if not isinstance(metadata, DividedStep):
        return ["stock"]
    names = {DecodeCall: "decode", PrefillCall: "slice", StockCall: "stock"}
    return [names[type(call)] for call in calls_of(metadata, layer)]


def assert_attends_rightly(layer, metadata, common):
    impl, fp8 = private.impls(layer)[0], layer.kv_cache_dtype == "fp8"
    dtype = torch.float8_e4m3fn if fp8 else torch.bfloat16
    q, k, v = (0.5, 3, 0.25) if fp8 else (1, 1, 1)
    for tensor, value in zip(private.scales(layer), (q, k, v), strict=True):
        tensor.fill_(value)
    layer._q_scale_float, layer._k_scale_float, layer._v_scale_float = q, k, v
    table, starts = common.block_table_tensor, common.query_start_loc.tolist()
    torch.manual_seed(0)
    query = (torch.randn(starts[-1] + 4, impl.head_size, impl.num_heads) * 2).to(dtype).mT
    cache = torch.randn(table.numel(), KV_HEADS, BLOCK, 2 * impl.head_size).to(dtype)
    out = torch.zeros(query.shape, dtype=torch.bfloat16)
    stored = cache.view(torch.uint8) if fp8 else cache
    layer.impl.forward(layer, query, None, None, stored, metadata, out)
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
