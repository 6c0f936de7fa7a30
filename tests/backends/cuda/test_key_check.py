"""How the check of the keys turns a compact layer into one of vLLM's, and when it does not."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.v1.attention import selector

from tests.backends.cuda.layers import attention, building
from vllm_kvslice import backends, log
from vllm_kvslice.backends import compact, key_check
from vllm_kvslice.backends.cuda.adapters.compact import BACKENDS
from vllm_kvslice.backends.cuda.adapters.flash import KVSliceFlashBackend
from vllm_kvslice.backends.key_check import probe

pytestmark = pytest.mark.skipif(
    backends.vllm_release() < backends.COMPACT_VLLM, reason="this vLLM lacks the hook"
)
INT8 = "kvslice_int8"
OPTIONS = {"sinks": torch.ones(4), "per_layer_sliding_window": 20, "logits_soft_cap": 30.0}


@pytest.fixture
def config(monkeypatch):
    """Four compact layers, of which the last reads the cache of the one before."""
    compact.register()
    monkeypatch.setattr(selector, "get_attn_backend", lambda *_, **__: KVSliceFlashBackend)
    with building() as config:
        for index, options in enumerate(
            [{}, OPTIONS, {}, {"kv_sharing_target_layer_name": "layers.2"}]
        ):
            attention(BACKENDS[INT8], INT8, f"layers.{index}", **options)
        yield config


def cache_types(config):
    layers = config.compilation_config.static_forward_context.values()
    return [layer.impl.kv_cache_dtype for layer in layers]


def plain_fields(target):
    fields = vars(target).items()
    return {
        name: repr(x) for name, x in fields if name[0] != "_" and name not in ("impl", "config")
    }


def test_a_spoiled_layer_becomes_what_vllm_builds_for_a_skipped_one(config):
    key_check.apply(config, INT8, {"layers.0": 0.049, "layers.1": 0.051})
    assert cache_types(config) == [INT8, "auto", INT8, INT8]
    assert config.cache_config.kv_cache_dtype_skip_layers == ["1"]
    changed = config.compilation_config.static_forward_context.pop("layers.1")
    config.model_config = SimpleNamespace(dtype=torch.bfloat16, is_mm_prefix_lm=False)
    skipped = attention(name="layers.1", **OPTIONS)
    skipped.impl.process_weights_after_loading(torch.bfloat16)
    assert plain_fields(changed) == plain_fields(skipped)
    assert plain_fields(changed.impl) == plain_fields(skipped.impl)


@pytest.mark.parametrize("noise", [{"layers.2": 1.0}, {"layers.3": float("nan")}])
def test_layers_that_share_a_cache_change_together(config, noise):
    key_check.apply(config, INT8, noise)
    assert cache_types(config) == [INT8, INT8, "auto", "auto"]


def test_int4_has_a_limit_of_its_own(config):
    key_check.apply(config, "kvslice_int4", {"layers.0": 0.24, "layers.1": 0.26})
    assert config.cache_config.kv_cache_dtype_skip_layers == ["1"]


@pytest.mark.parametrize("tokens", [40, 128])
def test_int4_is_judged_on_its_centred_keys(tokens):
    key = torch.randn(tokens, 2, 64, generator=torch.manual_seed(0))
    shifted = key + 40 * torch.eye(64)[7]
    plain, biased = (probe._mean_squared_errors("kvslice_int4", x).mean() for x in (key, shifted))
    assert 0.001 < plain < 0.005 and biased < 1.2 * plain


def test_the_heads_of_all_ranks_and_the_layers_of_all_stages_count():
    ranks = [{"layers.0": 0.0}, {"layers.0": 0.5}, {"layers.9": 4.0}]
    assert key_check.combine(ranks) == {"layers.0": 0.5, "layers.9": 2.0}


def test_where_replicas_may_join_later_the_start_stops_with_the_flag_to_use(config):
    config.parallel_config.enable_elastic_ep = True
    config.cache_config.kv_cache_dtype_skip_layers = ["sliding_window"]
    with pytest.raises(ValueError, match=r"^kvslice: .*-skip-layers sliding_window 0 11$"):
        key_check.apply(config, INT8, {"layers.0": 1.0, "layers.11": 1.0})


def test_a_layer_on_a_backend_of_the_models_own_is_never_rebuilt(config):
    layer = config.compilation_config.static_forward_context["layers.0"]
    layer.attn_backend = type("Chunked", (layer.attn_backend,), {})
    with pytest.raises(ValueError, match=r"Add --kv-cache-dtype-skip-layers 0$"):
        key_check.apply(config, INT8, {"layers.0": 1.0})


def test_dummy_weights_keep_every_layer_compact(config):
    config.cache_config.cache_dtype, config.load_config.load_format = INT8, "dummy"
    with mock.patch.object(log, "warning_once") as warn:
        key_check._check(SimpleNamespace(vllm_config=config))
    assert cache_types(config) == [INT8] * 4 and "not checked" in warn.call_args.args[0]
