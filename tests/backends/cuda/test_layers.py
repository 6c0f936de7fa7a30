"""Both layouts under vLLM's own attention layer. Only FlashAttention itself is a stand-in."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import fa_utils, flash_attn

from tests.backends.cuda.layers import HEADS, KV_HEADS, SIZE, attention, building
from vllm_kvslice import backends, settings
from vllm_kvslice.backends.cuda import flash, private
from vllm_kvslice.backends.cuda.batch import MAX_DECODES, Slicing
from vllm_kvslice.backends.cuda.paged import KVSlicePagedBackend

pytestmark = pytest.mark.vllm


def written(layer, cache):
    key, value = torch.rand(2, 2, KV_HEADS, SIZE, dtype=torch.bfloat16) + 1
    layer.impl.do_kv_cache_update(layer, key, value, cache, torch.tensor([-1, 37]))
    assert cache.count_nonzero() == 2 * KV_HEADS * SIZE
    return key[1], value[1]


def test_flash_writes_where_vllm_reads():
    with building():
        cache = torch.zeros(3, 16, KV_HEADS, 2 * SIZE).transpose(1, 2)
        assert torch.equal(torch.cat(written(attention(), cache), dim=-1), cache[2, :, 5])


def test_paged_writes_where_vllm_reads():
    with building():
        memory = torch.zeros(2, 3, 16, KV_HEADS * SIZE)
        cache = (
            memory if backends.vllm_release() == backends.OLDEST_VLLM else memory.transpose(0, 1)
        )
        key, value = written(attention(KVSlicePagedBackend), cache)
    assert torch.equal(memory[0, 2].view(KV_HEADS, -1, 16, 8)[:, :, 5].flatten(1), key)
    assert torch.equal(memory[1, 2].view(KV_HEADS, SIZE, 16)[:, :, 5], value)


@pytest.mark.parametrize(
    ("options", "model", "message"),
    [
        ({"logits_soft_cap": 30.0}, {}, "capped logits"),
        ({"kv_sharing_target_layer_name": "layers.0.other"}, {}, "layers share"),
        ({"per_layer_sliding_window": 64}, {}, "sliding window in this vLLM"),
        ({}, {"is_mm_prefix_lm": True}, "mask other than"),
        ({}, {"rswa_window": 128}, "mask other than"),
    ],
)
def test_paged_refuses_what_its_readers_would_get_wrong(monkeypatch, options, model, message):
    monkeypatch.setattr(private, "vllm_release", lambda: (0, 26, 0))
    plain = {"is_mm_prefix_lm": False, "rswa_window": None, "dtype": torch.bfloat16}
    with building() as config, pytest.raises(settings.SettingsError, match=message):
        config.model_config = SimpleNamespace(**plain | model)
        attention(KVSlicePagedBackend, **options)


def test_the_scales_are_the_layers_own():
    with building():
        layer = attention(cache_dtype="fp8")
    buffers = dict(layer.named_buffers())
    assert all(
        s is buffers[f"_{n}_scale"] for n, s in zip("qkv", private.scales(layer), strict=True)
    )


def flash_attention(q, k, v, out, softmax_scale, causal, **_):
    keys, values = (x.float().repeat_interleave(HEADS // KV_HEADS, 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), keys) * softmax_scale
    if causal:
        scores += torch.full(scores.shape[1:], -torch.inf).triu(len(k) - len(q) + 1)
    result = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).to(q.dtype)
    return result if out is None else out.copy_(result), scores.logsumexp(-1)


def paged_attention(self, layer, query, key, value, cache, metadata, output, *_):
    starts = metadata.query_start_loc.tolist()
    assert starts[-1] == metadata.num_actual_tokens
    for row, length in enumerate(metadata.seq_lens.tolist()):
        rows = slice(starts[row], starts[row + 1])
        assert length <= metadata.max_seq_len and len(query[rows]) <= metadata.max_query_len
        tokens = cache[metadata.block_table[row]].transpose(1, 2).flatten(0, 1)[:length]
        flash_attention(query[rows], *tokens.chunk(2, -1), output[rows], self.scale, True)
    return output


# Query lengths and sequence lengths.
MIXED = [1, 60, 5, 40], [150, 155, 90, 70]  # A decode, a long prefill, a short one, a long one.
DECODES = [1, 1, 1, 0], [150, 1, 90, 0]  # The last pads the batch for a CUDA graph.


def step(
    slicing,
    mode=CUDAGraphMode.FULL_AND_PIECEWISE,
    batch=MIXED,
    decodes=False,
    window=None,
    prefix=0,
    **more,
):
    queries, requests = batch[0], len(batch[0])
    starts, lengths = torch.tensor([0, *queries]).cumsum(0).int(), torch.tensor(batch[1]).int()
    table = torch.randperm(10 * requests, generator=torch.manual_seed(0)).int().view(-1, 10)
    common = CommonAttentionMetadata(
        query_start_loc=starts,
        query_start_loc_cpu=starts,
        seq_lens=lengths,
        seq_lens_cpu_upper_bound=lengths,
        num_reqs=requests,
        num_actual_tokens=sum(queries),
        max_query_len=max(queries),
        max_seq_len=max(batch[1]),
        block_table_tensor=table,
        slot_mapping=torch.arange(sum(queries)),
        **more,
    )
    config = mock.MagicMock()
    config.compilation_config.configure_mock(cudagraph_mode=mode, max_cudagraph_capture_size=512)
    config.model_config.configure_mock(rswa_window=None, is_mm_prefix_lm=False)
    config.parallel_config.decode_context_parallel_size = 1
    config.scheduler_config.max_num_seqs = requests
    with (
        mock.patch.object(flash, "_slicing", return_value=slicing),
        mock.patch.object(flash, "_decodes", return_value=decodes),
        mock.patch.object(flash_attn, "get_flash_attn_version", return_value=2),
    ):
        spec = mock.MagicMock(dcp_sharded=False, sliding_window=window)
        builder = flash.KVSliceFlashBuilder(spec, [], config, "cpu")
    return builder.build(common_prefix_len=prefix, common_attn_metadata=common)


SLICING = Slicing(threshold=64, min_query=16, chunk_size=64, longest_slice=64, may_merge=True)


def test_a_mixed_batch_gives_the_same_sliced(monkeypatch):
    monkeypatch.setattr(fa_utils, "flash_attn_varlen_func", flash_attention, raising=False)
    monkeypatch.setattr(flash_attn.FlashAttentionImpl, "forward", paged_attention)
    with building():
        layer = attention()
        query, cache = torch.randn(106, HEADS, SIZE) * 2, torch.randn(40, KV_HEADS, 16, 2 * SIZE)
    layer.impl.slicing, metadata = SLICING, step(SLICING)
    assert [len(prefill.plan.tiles) for prefill in metadata.long] == [3, 2]
    ours, stock = (
        layer.impl.forward(layer, query, None, None, cache, each, torch.full_like(query, torch.nan))
        for each in (metadata, step(None))
    )
    torch.testing.assert_close(ours, stock, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("slicing", [None, SLICING])
@pytest.mark.parametrize(("own", "expected"), [(None, [-1, -1]), (20, [19, 0])])
def test_a_layer_keeps_its_own_window_in_a_mixed_cache_group(monkeypatch, slicing, own, expected):
    monkeypatch.setattr(fa_utils, "flash_attn_varlen_func", flash_attention, raising=False)
    monkeypatch.setattr(flash_attn, "flash_attn_varlen_func", paged := mock.Mock(), raising=False)
    monkeypatch.setattr(flash_attn, "get_flash_attn_version", lambda **_: 3)
    with building():
        layer = attention(per_layer_sliding_window=own)
        query, cache = torch.randn(106, HEADS, SIZE), torch.randn(40, KV_HEADS, 16, 2 * SIZE)
    layer.impl.slicing = None if own else slicing
    layer.impl.forward(layer, query, None, None, cache, step(slicing, window=20), query.clone())
    assert {tuple(call.kwargs["window_size"]) for call in paged.call_args_list} == {tuple(expected)}


def test_a_step_that_a_cuda_graph_may_hold_is_not_sliced():
    assert type(step(SLICING, CUDAGraphMode.FULL)) is flash_attn.FlashAttentionMetadata


def test_speculative_decoding_is_not_sliced_and_says_so(monkeypatch):
    monkeypatch.setenv(settings.SLICE_ENABLED, "1")
    with building() as config, mock.patch.object(flash.log, "warning_once") as warn:
        config.model_config = SimpleNamespace(
            max_model_len=9000, is_mm_prefix_lm=False, rswa_window=None
        )
        assert flash._slicing(config).threshold == config.scheduler_config.max_num_batched_tokens
        config.speculative_config = object()
        assert flash._slicing(config) is None
    warn.assert_called_once_with("prefill is not sliced with speculative decoding")


def test_speculative_decoding_keeps_vllms_decode_and_says_so(monkeypatch):
    monkeypatch.setenv(settings.DECODE, "1")
    with building() as config, mock.patch.object(flash.log, "warning_once") as warn:
        config.model_config = SimpleNamespace(is_mm_prefix_lm=False, rswa_window=None)
        assert flash._decodes(config)
        config.speculative_config = object()
        assert not flash._decodes(config)
    warn.assert_called_once_with("decode attention is vLLM's own with speculative decoding")


def decoding_layer(monkeypatch, **options):
    monkeypatch.setenv(settings.DECODE, "1")
    monkeypatch.setattr(flash_attn, "get_flash_attn_version", lambda **_: 3)
    with building():
        return attention(**options)


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("fp8", [False, True])
def test_decodes_see_their_own_keys(monkeypatch, window, fp8):
    kind, dtype = ("fp8", torch.float8_e4m3fn) if fp8 else ("auto", torch.bfloat16)
    layer = decoding_layer(monkeypatch, per_layer_sliding_window=window, cache_dtype=kind)
    q, k, v = (0.5, 3, 0.25) if fp8 else (1, 1, 1)
    for tensor, value in zip(private.scales(layer), (0.5, 3, 0.25), strict=True):
        tensor.fill_(value)  # Only an fp8 cache is scaled.
    query = torch.randn(8, SIZE, HEADS).to(dtype).mT
    cache = torch.randn(40, KV_HEADS, 16, 2 * SIZE).to(dtype)
    out = torch.zeros(8, HEADS, SIZE, dtype=torch.bfloat16)
    metadata = step(None, batch=DECODES, decodes=True)
    layer.impl.forward(
        layer, query, None, None, cache.view(torch.uint8) if fp8 else cache, metadata, out
    )
    for row, length in enumerate(DECODES[1][:3]):
        tokens = cache.float()[metadata.block_table[row]].transpose(1, 2).flatten(0, 1)[:length]
        keys, values = tokens[-(window or length) :].chunk(2, -1)
        expected, _ = flash_attention(
            query[row, None].float() * q, keys * k, values * v, None, SIZE**-0.5, False
        )
        torch.testing.assert_close(out[row], expected[0].bfloat16())
    assert not out[3:].any()


@pytest.mark.parametrize(
    "how",
    [
        {"batch": MIXED},
        {"batch": DECODES, "mode": CUDAGraphMode.FULL},  # Its graph may be replayed for prefills.
    ],
)
def test_other_steps_keep_vllms_attention(how):
    assert type(step(None, decodes=True, **how)) is flash_attn.FlashAttentionMetadata


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ({"batch": [[1] * (MAX_DECODES + 1)] * 2}, f"more than {MAX_DECODES} requests"),
        ({"batch": DECODES, "causal": False}, "not causal"),
        ({"batch": ([1, 1], [150, 90]), "prefix": 32}, "cascade"),
    ],
)
def test_decodes_that_keep_vllms_attention_say_so(how, words):
    with mock.patch.object(flash.log, "info_once") as say:
        metadata = step(None, decodes=True, **how)
    assert type(metadata) is flash_attn.FlashAttentionMetadata
    assert words in say.call_args.args[0]


@pytest.mark.parametrize(
    ("options", "obstacle"),
    [
        ({"logits_soft_cap": 30.0}, "capped logits"),
        ({"sinks": torch.zeros(HEADS)}, "attention sinks"),
    ],
)
def test_a_layer_that_the_kernel_cannot_serve_stays_vllms(monkeypatch, options, obstacle):
    monkeypatch.setattr(flash_attn, "flash_attn_supports_sinks", lambda: True, raising=False)
    with mock.patch.object(flash.log, "info_once") as say:
        layer = decoding_layer(monkeypatch, **options)
    say.assert_called_once_with(f"decode attention is vLLM's own in layers with {obstacle}")
    metadata = step(None, batch=DECODES, decodes=True)
    with mock.patch.object(flash_attn.FlashAttentionImpl, "forward") as stock:
        layer.impl.forward(layer, *[None] * 4, metadata, None)
    stock.assert_called_once()
