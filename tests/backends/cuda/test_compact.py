"""The backend for the compact caches: it serves every step, or it stops the start."""

import random
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import CacheConfig, cache
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backend
from vllm.v1.attention.selector import AttentionSelectorConfig

from tests.backends.cuda.layers import KV_HEADS, attention, building
from tests.backends.cuda.steps import (
    BLOCK,
    DECODES,
    batch,
    build,
    engine,
    exact,
    paths_of,
    setting,
    speculating,
)
from tests.backends.cuda.test_install import platform  # noqa: F401
from vllm_kvslice import backends, ops, plugin, settings
from vllm_kvslice.backends import compact as formats
from vllm_kvslice.backends import cuda
from vllm_kvslice.backends.cuda import decode, fusion, router, selfcheck
from vllm_kvslice.backends.cuda.adapters import compact as adapter
from vllm_kvslice.backends.cuda.adapters import impl, support_of
from vllm_kvslice.backends.cuda.adapters.flash import KVSliceFlashBackend
from vllm_kvslice.formats import COMPACT
from vllm_kvslice.ops import compact

pytestmark = pytest.mark.skipif(
    backends.vllm_release() < backends.COMPACT_VLLM, reason="this vLLM lacks the hook"
)
INT8, K8V4, _ = adapter.BACKENDS
REFUSED = f"kvslice: --kv-cache-dtype {INT8} cannot be served because "
LARGE_STEPS = setting("config.scheduler_config.max_num_batched_tokens", 1024)


@pytest.fixture(autouse=True)
def unregistered(monkeypatch):
    others = [name for name in cache.KV_CACHE_DTYPES if name not in adapter.BACKENDS]
    monkeypatch.setattr(cache, "KV_CACHE_DTYPES", others)
    monkeypatch.setattr(cache, "is_known_kv_cache_dtype", others.__contains__)


@contextmanager
def serving(options=None, name=INT8, **more):
    formats.register()
    layer = {"cache_dtype": name} | (options or {})
    with engine(layer, backend=adapter.BACKENDS[name], **{"environ": {}} | more) as running:
        yield running


def assert_writes_and_attends_rightly(layer, metadata, common):
    torch.manual_seed(0)
    table, starts = common.block_table_tensor, common.query_start_loc.tolist()
    size, slots = layer.head_size, torch.arange(table.numel() * BLOCK)
    stored = compact.zeros(layer.kv_cache_dtype, table.numel(), BLOCK, KV_HEADS, size)
    key, value = torch.randn(2, len(slots), KV_HEADS, size)
    layer.impl.do_kv_cache_update(layer, key, value, stored.transpose(1, 2), slots)
    query = torch.randn(starts[-1], layer.num_heads, size)
    out = torch.full_like(query, torch.nan)
    layer.impl.forward(layer, query, None, None, stored.transpose(1, 2), metadata, out)
    for row, length in enumerate(common.seq_lens.tolist()):
        rows, own = slice(*starts[row : row + 2]), slots.view(-1, BLOCK)[table[row]].flatten()
        keys, values = compact.read(COMPACT[layer.kv_cache_dtype], stored, own[:length], size)
        assert (keys - key[own[:length]]).norm() <= 0.02 * keys.norm()
        expected, _ = exact(query[rows], keys, values, size**-0.5, window=layer.sliding_window)
        torch.testing.assert_close(out[rows].float(), expected, rtol=0.01, atol=0.01)


@pytest.mark.parametrize(("name", "window"), [(INT8, None), (K8V4, 20)])
@pytest.mark.parametrize(
    ("step", "counted"),
    [
        (DECODES, {"decode": 3}),
        (([1, 60, 12], [150, 1055, 90]), {"decode": 73}),
        (([1, 4, 600, 1, 30], [150, 9, 1055, 77, 30]), {"decode": 5, "slice": 631}),
        (([520], [520]), {"slice": 520}),
    ],
)
def test_every_request_is_served_with_no_variable(name, window, step, counted, any_keys_are_enough):
    with serving({"per_layer_sliding_window": window}, name, change=LARGE_STEPS) as running:
        metadata, paths = build(running, common := batch(*step))
        assert paths == counted
        assert_writes_and_attends_rightly(running.layers[0], metadata, common)


def test_decodes_with_few_keys_are_gathered_with_the_prefills():
    with serving(change=LARGE_STEPS) as running:
        metadata, paths = build(running, common := batch([1, 4, 600], [150, 9, 700]))
        assert paths == {"slice": 605}
        assert_writes_and_attends_rightly(running.layers[0], metadata, common)


@pytest.mark.parametrize("seed", range(12))
def test_any_step_is_served_rightly_however_it_is_divided(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(router, "_MIN_MIXED_BYTES", rng.choice((1, 2**30)))
    queries = [rng.randint(1, 8) for _ in range(rng.randint(0, 3))]
    queries += [rng.choice((1, 9, 70, 300, 300)) for _ in range(3)]
    lengths = [query + rng.choice((0, rng.randint(1, 800))) for query in queries]
    options = {"per_layer_sliding_window": rng.choice((None, 20))}
    environ = rng.choice(({}, {settings.PREFILL_CHUNK_SIZE: "1024"}, {settings.SHARE: "0"}))
    with serving(options, change=LARGE_STEPS, environ=environ) as running:
        metadata, paths = build(running, common := batch(queries, lengths))
        assert sum(paths.values()) == sum(queries)
        assert_writes_and_attends_rightly(running.layers[0], metadata, common)


def fp8_checkpoint(strategy):
    if strategy is None:
        return get_quantization_config("fp8")(is_checkpoint_fp8_serialized=True)
    scheme = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": strategy}
    given = {"format": "float-quantized", "config_groups": {}, "kv_cache_scheme": scheme}
    return get_quantization_config("compressed-tensors").from_config(given)


@pytest.mark.parametrize("strategy", [None, "tensor", "attn_head"])
def test_a_checkpoints_fp8_scales_change_nothing(strategy, any_keys_are_enough):
    def load(config, layer):
        LARGE_STEPS(config, layer)
        for scale in (layer.q_scale, layer.k_scale, layer.v_scale):
            scale.fill_(0.03)
        layer.quant_method.process_weights_after_loading(layer)
        layer.process_weights_after_loading()

    with serving({"quant_config": fp8_checkpoint(strategy)}, change=load) as running:
        (layer,) = running.layers
        assert layer.kv_cache_dtype == INT8 and layer.query_quant is None
        assert layer._q_scale.max() < 1
        metadata, paths = build(running, common := batch([1, 600], [150, 700]))
        assert paths == {"decode": 1, "slice": 600}
        assert_writes_and_attends_rightly(layer, metadata, common)


def test_decodes_beyond_the_workspace_are_gathered():
    with serving() as running:
        (only,) = running.builder.routers.values()
        only.most_tokens = 20
        metadata, paths = build(running, common := batch([8] * 4, [50] * 4))
        assert paths == {"decode": 16, "slice": 16}
        assert_writes_and_attends_rightly(running.layers[0], metadata, common)


@pytest.mark.parametrize(
    ("environ", "off"),
    [
        ({}, set()),
        ({settings.FAST: "0", settings.DECODE: "0", settings.PREFILL: "0"}, {"fusion"}),
        ({settings.SHARE: "0", settings.SLICE_THRESHOLD: "0"}, {"share"}),
    ],
)
def test_variables_switch_off_only_what_it_can_do_without(environ, off):
    with serving(environ=environ) as running:
        verdicts = support_of(running.layers[0]).verdicts
    assert {name for name, verdict in verdicts.items() if verdict.active is False} == off


@pytest.mark.parametrize("drafts", [2, 15])
def test_only_decode_attention_goes_into_full_graphs(drafts):
    with serving(change=speculating(drafts)) as running:
        support = running.builder.get_cudagraph_support(running.config, None)
        metadata, _ = build(running, batch([drafts + 1] * 40, [90] * 40))
        assert paths_of(metadata, running.layers[0]) == ["decode"]
    assert support == AttentionCGSupport.UNIFORM_BATCH


@pytest.mark.parametrize(
    ("options", "change", "cause"),
    [
        ({"alibi_slopes": [1.0] * 4}, None, "ALiBi"),
        ({"logits_soft_cap": 2000.0}, None, "so large a cap"),
        ({"heads": 66}, None, "in groups of 33"),
        ({"new_option": 3}, None, "the layer option `new_option`"),
        ({}, setting("config.scheduler_config.max_num_seqs", 4096), "--max-num-seqs of 2048"),
        ({}, setting("config.parallel_config.enable_dbo", True), "micro-batching"),
        ({}, setting("config.cache_config.kv_sharing_fast_prefill", True), "--kv-sharing-fast"),
        ({}, setting("config.model_config.is_mm_prefix_lm", True), "a multimodal mask"),
    ],
)
def test_a_layer_that_it_cannot_serve_stops_the_start(options, change, cause):
    with pytest.raises(ValueError, match=f"^{REFUSED}.*{cause}"), serving(options, change=change):
        pass


def test_a_step_that_is_not_causal_is_never_served():
    with serving() as running, pytest.raises(ValueError, match=f"^{REFUSED}.*not causal"):
        build(running, batch(*DECODES, causal=False))


@pytest.mark.parametrize("check", ["compact_error", "decode_error"])
def test_a_failed_self_check_stops_the_start(check):
    with serving() as running:
        (layer,), cpu = running.layers, torch.device("cpu")
        adapter.require_served(layer.impl.self_check(support_of(layer), cpu))
        with (
            mock.patch.object(selfcheck, check, return_value=2.0),
            mock.patch.object(decode, "reserve"),
            pytest.raises(ValueError, match=f"^{REFUSED}it failed its self-check"),
        ):
            layer.impl.bound = None
            impl.self_checked.clear()
            with mock.patch.object(
                selfcheck, "run", lambda s, _, *w, run=selfcheck.run: run(s, cpu, *w)
            ):
                layer.impl.bind(layer, SimpleNamespace(type="cuda"))


def choose(platform, selected=None, **changes):  # noqa: F811
    layer = AttentionSelectorConfig(128, torch.bfloat16, INT8, None)._replace(**changes)
    with mock.patch.object(fusion, "install"):
        return platform.get_attn_backend_cls(selected, attn_selector_config=layer)


@pytest.mark.parametrize("selected", [None, Backend.CUSTOM])
def test_the_flag_alone_picks_our_backend(platform, selected):  # noqa: F811
    backends.install(settings.Settings())
    assert CacheConfig(cache_dtype=INT8).cache_dtype == INT8
    sinks = {"has_sink": True, "has_sliding_window": True, "use_per_head_quant_scales": True}
    assert choose(platform, selected, **sinks).endswith(INT8)
    assert choose(platform, kv_cache_dtype=K8V4).endswith(K8V4)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_mla": True, "head_size": 576}, "MLA"),
        ({"head_size": 96}, "not 96"),
        ({"block_size": 24}, "--block-size"),
        ({"use_mm_prefix": True}, "--language-model-only"),
        ({"selected": Backend.TRITON_ATTN}, "not TRITON_ATTN"),
        ({"dtype": torch.float32}, "dtype not supported"),
        ({"use_non_causal": True}, "non-causal"),
        ({"use_dcp": True}, "DCP"),
    ],
)
def test_the_selector_refuses_in_one_line(platform, changes, cause):  # noqa: F811
    backends.install(settings.Settings())
    with pytest.raises(ValueError, match=f"^{REFUSED}[^\n]*{cause}[^\n]*$"):
        choose(platform, **changes)


def test_the_paged_layout_is_refused(platform, monkeypatch):  # noqa: F811
    monkeypatch.setenv(settings.LAYOUT, "paged")
    backends.install(settings.load())
    with pytest.raises(ValueError, match=f"^{REFUSED}{settings.LAYOUT} is paged"):
        choose(platform)


def test_the_flag_is_never_silently_ignored(platform):  # noqa: F811
    backends.install(settings.Settings())
    config = SimpleNamespace(
        compilation_config=SimpleNamespace(static_forward_context={}),
        cache_config=CacheConfig(cache_dtype=INT8),
        speculative_config=None,
    )
    with pytest.raises(ValueError, match=f"^{REFUSED}the model has no attention layer"):
        platform.update_block_size_for_backend(config)


def test_a_model_whose_layers_disagree_with_their_backends_is_refused():
    ours, vllms = adapter.BACKENDS[INT8], KVSliceFlashBackend

    def refusal(*layers):
        with building() as config, pytest.raises(ValueError, match=f"^{REFUSED}") as raised:
            config.cache_config.cache_dtype = INT8
            for index, (backend, name) in enumerate(layers):
                target = {"kv_sharing_target_layer_name": "layers.0"} if index else {}
                attention(backend, "auto", f"layers.{index}", **target).kv_cache_dtype = name
            cuda._require_own_layers(config)
        return str(raised.value)

    assert "insists on the FLASH_ATTN" in refusal((vllms, INT8))
    assert "does not let layers.0 skip it" in refusal((ours, "auto"))
    assert "Skip both or neither" in refusal((vllms, "auto"), (ours, INT8))
    assert "Skip both or neither" in refusal((ours, INT8), (vllms, "auto"))


def test_without_kernels_the_name_is_refused_with_the_cause(platform, monkeypatch):  # noqa: F811
    monkeypatch.setattr(ops, "extension_status", lambda: ops.ExtensionStatus(False, "no nvcc"))
    backends.install(settings.Settings())
    with pytest.raises(ValueError, match=f"{REFUSED}no nvcc"):
        CacheConfig(cache_dtype=INT8)


def test_with_the_plugin_off_the_name_is_refused_with_the_cause(platform, monkeypatch):  # noqa: F811
    monkeypatch.setenv(settings.ENABLED, "0")
    monkeypatch.setattr(plugin, "_installed", False)
    plugin.register()
    assert CacheConfig(cache_dtype="fp8").cache_dtype == "fp8"
    with pytest.raises(ValueError, match=f"{REFUSED}{settings.ENABLED} is off"):
        CacheConfig(cache_dtype=INT8)
