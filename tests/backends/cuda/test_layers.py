"""The cache write of both layouts, under vLLM's own attention layer."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

from tests.backends.cuda.layers import KV_HEADS, SIZE, attention, building
from vllm_kvslice import backends, ops, settings
from vllm_kvslice.backends.cuda import private
from vllm_kvslice.backends.cuda.adapters.paged import KVSlicePagedBackend, KVSlicePagedBuilder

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


def test_paged_takes_a_window_from_the_release_that_corrected_it(monkeypatch):
    with building():
        monkeypatch.setattr(private, "vllm_release", lambda: (0, 32, 0))
        assert attention(KVSlicePagedBackend, per_layer_sliding_window=64).sliding_window == 64
        monkeypatch.setattr(private, "vllm_release", lambda: (0, 31, 0))
        with pytest.raises(settings.SettingsError, match="sliding window"):
            attention(KVSlicePagedBackend, name="other", per_layer_sliding_window=64)


def test_a_paged_step_reports_an_earlier_fault(monkeypatch):
    monkeypatch.setattr(ops, "raise_if_faulted", mock.Mock(side_effect=IndexError))
    with pytest.raises(IndexError):
        KVSlicePagedBuilder.build(object.__new__(KVSlicePagedBuilder), 0, None)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer.impl, "rotates_keys", True),
        lambda layer: setattr(layer, "rotates_keys", True),
        lambda layer: setattr(layer.impl, "kv_cache_dtype", "nvfp4"),
    ],
)
def test_a_layer_with_an_unknown_option_keeps_vllms_write(change):
    with building(), mock.patch.object(FlashAttentionImpl, "do_kv_cache_update") as stock:
        change(layer := attention())
        layer.impl.do_kv_cache_update(layer, key := torch.ones(1), "value", "cache", "slots")
    stock.assert_called_once_with(layer.impl, layer, key, "value", "cache", "slots")
