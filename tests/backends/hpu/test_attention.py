"""Our attention layers, hooks and self-tests together, on the stand-in for vllm-gaudi."""

from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import torch

from tests.habana_standin import bridge, ops
from vllm_kvslice import settings
from vllm_kvslice.errors import UserError
from vllm_kvslice.slicing.reference import BF16_LIMIT, reference_attention, worst_head_error

SLICED = {settings.STRATEGY: "pad", settings.SLICE_THRESHOLD: "512"}
BUCKETS = [(1, 384, blocks) for blocks in (0, 4, 8)]
TABLE = [9, 2, 12, 5, 1, 7, 14, 3]
# The second and third prefills have padding in their contexts. The last step is a decode.
STEPS = [(0, 380), (380, 300), (680, 250), (930, 1)]
HEADS, KV_HEADS, SIZE, SCALE = 4, 2, 32, 0.25
SINKS = torch.tensor([3.0, 6.0, 4.0, 5.0]).bfloat16()
FEATURES = {
    "plain": {},
    "window": {"window": 40},
    "sinks": {"sinks": SINKS},
    "cap": {"softcap": 1.5},
    "all three": {"window": 40, "sinks": SINKS, "softcap": 1.5},
}


@pytest.fixture(autouse=True)
def card():
    torch.manual_seed(0)
    with bridge.installed(), ops.using() as card:
        yield card


def start(gaudi, environ, backend, *args, **kwargs):
    """Build one layer of the backend that the platform picks, and warm the runner up."""
    gaudi.vllm_config.scheduler_config.max_num_batched_tokens = 384
    gaudi.install(environ)
    backend = resolve_name(gaudi.Platform.get_attn_backend_cls(backend))
    impl = backend.get_impl_cls()(*args, **kwargs)
    layer = type("Attention", (SimpleNamespace,), {})(impl=impl, get_attn_backend=lambda: backend)
    gaudi.vllm_config.compilation_config.static_forward_context["layer"] = layer
    runner = gaudi.Runner(BUCKETS)
    runner.warmup_model()
    ops.card.calls.clear()
    return impl, runner


def start_attention(gaudi, environ, window=None, sinks=None, softcap=None):
    sizes = HEADS, SIZE, SCALE, KV_HEADS
    return start(gaudi, environ, gaudi.BACKEND, *sizes, window, softcap, sinks=sinks)


def steps(gaudi, runner, last_blocks=None):
    """Yield each step's processed metadata, its tokens, and a function that pads them."""
    for first, count in STEPS:
        fields = {}
        if last_blocks and first:
            fields["window_block_list"] = torch.tensor(TABLE[: -(-first // 128)][-last_blocks:])
        if count == 1:
            step = runner.decode_step(first, TABLE)
        else:
            step = runner.prefill_step(first, count, TABLE, **fields)
        length = step.slot_mapping.shape[1]
        step = gaudi.Processor().process_metadata(step, 1, length, "cpu", torch.bfloat16)
        yield step, torch.arange(first, first + count), torch.arange(first, first + length)


def heads_first(tokens):
    return tokens[None].transpose(1, 2)


def errors(gaudi, impl, runner, features, last_blocks=None):
    """Return each step's distance from float64, over a cache that holds stale values."""
    query, key, value = (torch.randn(1100, n, SIZE).bfloat16() for n in (HEADS, KV_HEADS, KV_HEADS))
    cache = [torch.full((16 * 128, KV_HEADS, SIZE), 3.0).bfloat16() for _ in range(2)]
    found = []
    for step, real, padded in steps(gaudi, runner, last_blocks):
        inputs = (x[None, padded].flatten(2) for x in (query, key, value))
        out = impl.forward(None, *inputs, cache, step)[0, : len(real)].unflatten(1, (HEADS, SIZE))
        seen = query[real], key[: real[-1] + 1], value[: real[-1] + 1]
        expected = reference_attention(*map(heads_first, seen), scale=SCALE, **features)
        found.append(worst_head_error(heads_first(out), expected))
    return found


@pytest.mark.parametrize("environ", [SLICED, {}], ids=["sliced", "unsliced"])
@pytest.mark.parametrize("name", FEATURES)
def test_every_kind_of_step_matches_float64(gaudi, card, caplog, name, environ):
    features = FEATURES[name]
    impl, runner = start_attention(gaudi, environ, **features)
    assert max(errors(gaudi, impl, runner, features)) <= BF16_LIMIT
    assert ("exact on Gaudi" in caplog.text) == bool(features)
    assert ("active on Gaudi" in caplog.text) == ("first sliced" in caplog.text) == bool(environ)
    if "softcap" not in features:  # A capped prefill never calls FusedSDPA.
        assert any(call.statistics for call in card.calls) == bool(environ)


def test_a_window_that_is_one_token_longer_would_fail_in_every_step(gaudi):
    impl, runner = start_attention(gaudi, SLICED, window=41)
    assert min(errors(gaudi, impl, runner, {"window": 40})) > BF16_LIMIT


def test_a_windowed_decode_gathers_its_blocks_under_contiguous_paged_attention(gaudi):
    gaudi.config.use_contiguous_pa = True
    impl, runner = start_attention(gaudi, SLICED, window=40)
    assert max(errors(gaudi, impl, runner, {"window": 40})) <= BF16_LIMIT


@pytest.mark.parametrize("environ", [SLICED, {}], ids=["sliced", "unsliced"])
def test_a_windowed_layer_may_get_only_the_last_blocks_of_the_context(gaudi, card, environ):
    impl, runner = start_attention(gaudi, environ, window=40)
    assert max(errors(gaudi, impl, runner, {"window": 40}, last_blocks=2)) <= BF16_LIMIT
    assert max(call.key[-2] for call in card.calls) <= 2 * 128 + 384


def test_a_window_that_no_sequence_can_exceed_needs_no_correction(gaudi, caplog):
    start_attention(gaudi, {}, window=gaudi.vllm_config.model_config.max_model_len)
    assert "exact on Gaudi" not in caplog.text


def test_a_faulty_card_fails_the_self_test_and_serves_unsliced(gaudi, card, caplog):
    card.row_mask = "ignored"
    impl, runner = start_attention(gaudi, SLICED)
    assert "SELF-TEST FAILED" in caplog.text
    assert max(errors(gaudi, impl, runner, {})) <= BF16_LIMIT
    assert not any(call.statistics for call in card.calls)


def test_a_card_that_ignores_sinks_stops_the_start(gaudi, card):
    card.ignores_sinks = True
    with pytest.raises(UserError, match=r"SELF-TEST FAILED .* sinks: a first prefill differs"):
        start_attention(gaudi, {}, sinks=SINKS)


@pytest.mark.parametrize("environ", [SLICED, {}], ids=["sliced", "unsliced"])
def test_an_mla_prefill_matches_float64(gaudi, card, environ):
    weight = torch.randn(24, 2 * 32).bfloat16() / 5
    impl, runner = start(gaudi, environ, gaudi.MLA_BACKEND, SCALE, lambda x: (x @ weight, None))
    query, latent = torch.randn(1100, 2, 32).bfloat16(), torch.randn(1100, 24 + 16).bfloat16()
    cache = torch.full((16 * 128, 24 + 16), 3.0).bfloat16()
    for step, real, padded in list(steps(gaudi, runner))[:-1]:
        cache[step.slot_mapping[0]] = latent[padded]
        out = impl.forward_mha(query[padded], latent[padded], cache, step)[: len(real)]
        seen = query[real], *impl.expand(latent[: real[-1] + 1])
        expected = reference_attention(*map(heads_first, seen), scale=SCALE)
        assert worst_head_error(heads_first(out.unflatten(1, (2, 16))), expected) <= BF16_LIMIT
    assert any(call.statistics for call in card.calls) == bool(environ)
