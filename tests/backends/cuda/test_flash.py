"""How a step is divided, what its segments compute, and what is counted."""

import random
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import override_forward_context

from tests.backends.cuda.steps import (
    DECODES,
    FAST,
    MIXED,
    assert_attends_rightly,
    batch,
    build,
    engine,
    paths_of,
    setting,
    speculating,
)
from vllm_kvslice import metrics, ops, settings
from vllm_kvslice.backends.cuda import decode, prefill, router
from vllm_kvslice.backends.cuda.adapters.metadata import DividedStep, StockCall

pytestmark = pytest.mark.vllm
WINDOW, FP8, CAPPED = (
    {"per_layer_sliding_window": 20},
    {"cache_dtype": "fp8"},
    {"logits_soft_cap": 2.0},
)
SLICED_ONLY = FAST | {settings.DECODE: "0"}


@pytest.mark.parametrize("options", [{}, FP8, CAPPED])
def test_a_mixed_step_is_divided_and_right(options):
    with engine(options, environ=SLICED_ONLY) as running:
        metadata, counted = build(running, common := batch(*MIXED))
        (layer,) = running.layers
        assert paths_of(metadata, layer) == ["stock", "slice", "stock", "slice"]
        assert counted == {"slice": 100, "off": 1, "short_prefill": 12}
        assert_attends_rightly(layer, metadata, common)


@pytest.mark.parametrize("options", [{}, WINDOW, FP8, WINDOW | FP8])
def test_decodes_see_their_own_keys_and_padding_is_not_counted(options):
    with engine(options) as running:
        metadata, counted = build(running, common := batch(*DECODES, padding=1))
        assert paths_of(metadata, running.layers[0]) == ["decode"]
        assert (counted["decode"], counted.keys() - {"attended", "read"}) == (3, {"decode"})
        assert_attends_rightly(running.layers[0], metadata, common)


@pytest.mark.parametrize("environ", [{}, FAST])
def test_each_layer_of_a_cache_group_has_its_own_verdicts_and_window(environ):
    with engine(WINDOW, {}, CAPPED, environ=environ) as running:
        for step in (MIXED, DECODES):
            metadata, counted = build(running, common := batch(*step))
            for layer in running.layers:
                assert_attends_rightly(layer, metadata, common)
            if step is MIXED:
                windowed, plain, _ = (paths_of(metadata, layer) for layer in running.layers)
                assert "slice" not in windowed and ("slice" in plain) == bool(environ)
                assert counted.get("slice", 0) == (100 if environ else 0)


@pytest.mark.parametrize("fewest_bytes", [1, 30_000])
def test_random_steps_are_right_and_count_each_token_once(monkeypatch, fewest_bytes):
    monkeypatch.setattr(router, "_MIN_MIXED_BYTES", fewest_bytes)
    monkeypatch.setattr(router, "_MAX_JOINING_TOKENS", 32)
    rng = random.Random(0)
    with engine({}, WINDOW) as running:
        for _ in range(25):
            queries = [rng.choice((1, 1, 1, 3, 15, 16, 30)) for _ in range(rng.randint(1, 5))]
            pad = [0] * rng.randrange(3)
            common = batch(queries + pad, [n + rng.randrange(90) for n in queries] + pad, len(pad))
            metadata, counted = build(running, common)
            counted = {key: n for key, n in counted.items() if key not in ("attended", "read")}
            assert sum(counted.values()) == sum(queries) and "unreported" not in counted
            for layer in running.layers:
                assert_attends_rightly(layer, metadata, common)


def test_flash_attention_is_scheduled_only_for_what_is_left_to_it():
    def scheduled(step):
        running.schedules.reset_mock()
        build(running, batch(*step))
        return [call.kwargs["cache_seqlens"].tolist() for call in running.schedules.call_args_list]

    with engine() as running:
        scheduled(DECODES)
        assert scheduled(DECODES) == []
        assert scheduled(([60, 12], [900, 90])) == [[90]]
        assert scheduled(([12, 12], [900, 90])) == [[900, 90]]


@pytest.mark.parametrize(
    ("requests", "environ", "splits"), [(2, FAST, 0), (60, FAST, 4), (60, {}, 0)]
)
def test_many_short_prefills_get_fewer_splits_once_an_option_is_on(
    requests, environ, splits, monkeypatch
):
    monkeypatch.setattr(prefill, "_multiprocessors", lambda device: 24)
    no_graphs = setting("config.compilation_config.cudagraph_mode", CUDAGraphMode.NONE)
    with engine(environ=environ, change=no_graphs) as running:
        metadata, _ = build(running, batch([12] * requests, [1100] * requests))
    assert metadata.max_num_splits == splits
    assert (metadata.scheduler_metadata is None) == bool(splits)


@pytest.mark.parametrize(
    ("tiles", "requests", "splits"), [(48, 1, 2), (48, 2, 3), (66, 1, 2), (200, 1, 1), (1, 1, 128)]
)
def test_one_requests_splits_fit_the_gpu_at_once(tiles, requests, splits, monkeypatch):
    monkeypatch.setattr(prefill, "_multiprocessors", lambda device: 132)
    assert prefill._splits(torch.empty(tiles * 16, 8, 0), requests) == splits


def test_a_first_step_of_ours_leaves_later_schedules_their_window():
    with engine(WINDOW) as running:
        build(running, batch(*DECODES))
        metadata, _ = build(running, common := batch([12], [90]))
        assert metadata.scheduler_metadata is not None
        assert_attends_rightly(running.layers[0], metadata, common)


def test_the_default_set_up_hands_vllm_its_own_metadata_and_says_why():
    with engine(environ={}) as running:
        metadata, counted = build(running, batch(*MIXED))
        assert not isinstance(metadata, DividedStep) and running.schedules.call_count == 1
        assert running.builder.supports_update_block_table
        assert counted == {"off": 113} and running.said == ["active on CUDA: the cache write"]


def test_another_groups_metadata_is_never_reused_with_stale_tables():
    with engine() as running:
        assert not running.builder.supports_update_block_table


def test_every_step_reports_an_earlier_fault():
    with engine(environ={}) as running, pytest.raises(IndexError):  # noqa: SIM117
        with mock.patch.object(ops, "raise_if_faulted", side_effect=IndexError):
            build(running, batch(*DECODES))


def test_start_up_is_neither_counted_nor_logged_as_traffic():
    with engine() as running, mock.patch.object(metrics, "_files") as files:
        running.said.clear()
        for step in (MIXED, DECODES):
            assert isinstance(running.builder.build(0, batch(*step)), DividedStep)
        assert running.said == [] and not files.called
        for step in (MIXED, DECODES):
            build(running, batch(*step))
        assert "our decode attention is in use" in running.said
        assert any(line.startswith("first sliced prefill") for line in running.said)


def test_a_sequence_past_the_default_chunk_says_so(monkeypatch):
    monkeypatch.setattr("vllm_kvslice.backends.cuda.support.slicing.DEFAULT_CHUNK_SIZE", 1024)
    with engine(environ=FAST | {settings.PREFILL_CHUNK_SIZE: ""}) as running:
        assert build(running, batch([60, 40], [1055, 70]))[1] == {"slice": 40, "long_sequence": 60}
        unknown = batch([60], [90], seq_lens_cpu_upper_bound=None)
        assert build(running, unknown)[1] == {"no_lengths": 60}


def test_a_profiling_run_claims_the_workspace_only_where_it_is_used():
    query = torch.zeros(9, 4, 64, dtype=torch.bfloat16)
    with engine({}, WINDOW) as running, mock.patch.object(prefill, "claim_memory") as claim:
        for layer in running.layers:
            layer.impl.forward(layer, query, None, None, torch.empty(0), None, query.clone())
        claim.assert_called_once()
        idle_rank = running.layers[0]  # It has no metadata either, in every step.
        idle_rank.impl.forward(idle_rank, query, None, None, torch.ones(1), None, query.clone())
        claim.assert_called_once()


def test_a_draft_step_refreshes_our_plans_and_vllms_schedules():
    with engine({}, {"size": 72}) as running:
        if not hasattr(running.builder.stock, "update_draft_decode_metadata"):
            pytest.skip("this vLLM builds each draft step anew")
        metadata, _ = build(running, common := batch([1, 1], [150, 90]))
        assert_attends_rightly(running.layers[0], metadata, common)
        common.seq_lens += 1
        for (call,) in metadata.calls.values():
            if isinstance(call, StockCall):
                call.metadata.max_seq_len += 1
        running.builder.update_draft_decode_metadata(metadata)
        for layer in running.layers:
            assert_attends_rightly(layer, metadata, common)


SHORT_MIXED = [1, 8, 3, 12, 1], [150, 40, 3, 90, 70]


@pytest.mark.parametrize("options", [{}, WINDOW, FP8, CAPPED, {"size": 256}])
@pytest.mark.usefixtures("any_keys_are_enough", "no_prefill_joins")
def test_the_leading_short_queries_of_a_mixed_step_are_ours(options):
    with engine(options) as running:
        metadata, counted = build(running, common := batch(*SHORT_MIXED))
        assert paths_of(metadata, running.layers[0]) == ["decode", "stock"]
        assert (counted["decode"], counted["behind_prefill"]) == (12, 1)
        assert_attends_rightly(running.layers[0], metadata, common)
        assert running.builder.reorder_batch_threshold == 8


@pytest.mark.parametrize("options", [{}, WINDOW, FP8])
def test_short_prefills_join_the_decodes(options, any_keys_are_enough):
    with engine(options) as running:
        common = batch([1, 3, 16, 45, 1, 9, 0], [150, 40, 16, 300, 70, 100, 0], padding=2)
        metadata, counted = build(running, common)
        assert paths_of(metadata, running.layers[0]) == ["decode"] and counted["decode"] == 75
        assert_attends_rightly(running.layers[0], metadata, common)


@pytest.mark.parametrize("limit", ["_MAX_JOINING_TOKENS", "_MAX_JOINING_FLOPS", "MAX_REQUESTS"])
def test_larger_prefills_do_not_join(limit, monkeypatch, any_keys_are_enough):
    monkeypatch.setattr(router, limit, 4)
    with engine() as running:
        metadata, _ = build(running, batch(*SHORT_MIXED))
        assert paths_of(metadata, running.layers[0]) == ["decode", "stock"]


@pytest.mark.parametrize("drafts", [15, 31])
def test_long_drafts_are_verified_by_us(drafts, any_keys_are_enough, no_prefill_joins):
    tokens = drafts + 1
    with engine(change=speculating(drafts)) as running:
        assert running.builder.reorder_batch_threshold == tokens
        for queries, paths in ([tokens] * 2, ["decode"]), ([tokens, 3, 40], ["decode", "stock"]):
            metadata, _ = build(running, common := batch(queries, [90, 70, 50][: len(queries)]))
            assert paths_of(metadata, running.layers[0]) == paths
            assert_attends_rightly(running.layers[0], metadata, common)


def test_a_step_of_long_queries_alone_is_never_ours(any_keys_are_enough):
    with engine() as running:
        assert build(running, batch([10, 10], [900, 90]))[1] == {"short_prefill": 20}


def test_decodes_with_few_keys_stay_in_the_prefills_call():
    with engine() as running:
        assert build(running, batch([1, 12], [150, 90]))[1] == {
            "mixed_step": 1,
            "short_prefill": 12,
        }


def test_under_speculation_only_the_targets_prompts_are_sliced():
    with engine(change=speculating(2)) as running:
        common = batch([60, 40], [900, 90], is_prefilling=torch.tensor([False, True]))
        assert build(running, common)[1] == {"no_lengths": 60, "slice": 40}
        assert build(running, batch([60], [900]))[1] == {"no_lengths": 60}
        assert not isinstance(running.builder.build(0, common, fast_build=True), DividedStep)


@pytest.mark.parametrize(("drafts", "threshold", "decode"), [(15, 64, 1), (8, 32, 1), (3, 16, 0)])
def test_a_prefill_that_may_replay_the_decodes_graph_is_not_sliced(drafts, threshold, decode):
    """vLLM pads a prompt's last token to the length of a verification, to use that graph."""

    def counted(last):
        prefilling = torch.tensor([False, False, True])
        common = batch([drafts + 1] * 2 + [last], [300, 500, 700], is_prefilling=prefilling)
        return build(running, common)[1]

    environ = FAST | {settings.PREFILL_THRESHOLD: str(threshold), settings.DECODE: str(decode)}
    with engine(environ=environ, change=speculating(drafts)) as running:
        longest = max(drafts + 1, 8)
        assert "slice" not in counted(longest)
        assert counted(longest + 1)["slice"] == longest + 1


def test_each_forward_pass_plans_once_for_all_its_layers():
    with (
        engine({}, {}, {}) as running,
        mock.patch.object(ops, "plan_attention", wraps=ops.plan_attention) as planner,
    ):
        metadata, _ = build(running, common := batch([1, 1], [150, 90]))
        first, second, draft = running.layers
        planner.reset_mock()

        def plans_after(*layers):
            for layer in layers:
                assert_attends_rightly(layer, metadata, common)
            common.seq_lens += 1
            return planner.call_count

        with override_forward_context(SimpleNamespace()):
            assert plans_after(first, second) == 1
            assert plans_after(first, second) == 2  # as in a capture after its warm-up
        with override_forward_context(SimpleNamespace()):
            assert plans_after(draft) == 3


def test_all_layers_use_one_workspace_which_is_reserved_for_the_largest_step(monkeypatch):
    monkeypatch.setattr(decode, "_workspaces", {})
    with engine({}, WINDOW) as running:
        (reserved,) = decode._workspaces.values()
        for layer in running.layers:  # This happens again when weights are reloaded.
            decode.reserve(layer.impl.bound.support, reserved.device)
        metadata, _ = build(running, common := batch(*DECODES))
        for layer in running.layers:
            assert_attends_rightly(layer, metadata, common)
    assert all(call.plan.workspace is reserved for (call,) in metadata.calls.values())


@pytest.mark.parametrize(("share", "read"), [("1", 64 + 2 * 6), ("0", 2 * 70)])
def test_the_keys_of_real_requests_reach_the_metrics(published, share, read):
    with engine(environ=FAST | {settings.SHARE: share}) as running:
        common = batch([1, 1], [70, 70])
        common.block_table_tensor[1, :4] = common.block_table_tensor[0, :4]

        def run():
            assert_attends_rightly(running.layers[0], running.builder.build(0, common), common)

        run()  # warm-up
        with metrics.step(2, ""):
            run()
        metrics.flush()
    assert published == [(140, read)]


def test_vllms_tensors_may_be_longer_than_the_batch():
    common = batch([1, 1], [150, 90])
    longer = batch([1, 1, 1], [150, 90, 70], num_reqs=2, num_actual_tokens=2)
    longer.block_table_tensor[:2] = common.block_table_tensor
    with engine() as running:
        assert_attends_rightly(running.layers[0], running.builder.build(0, longer), common)


@pytest.mark.parametrize(("size", "bytes_each"), [(64, 1), (128, 2)])
def test_an_fp8_prefill_is_converted_where_that_is_faster(size, bytes_each):
    with (
        engine(FP8 | {"size": size}) as running,
        mock.patch.object(prefill, "gather_slots", wraps=prefill.gather_slots) as gather,
    ):
        metadata, _ = build(running, common := batch([60], [900]))
        assert_attends_rightly(running.layers[0], metadata, common)
    assert gather.call_args.args[0].itemsize == bytes_each


def test_a_layer_that_skips_the_cache_type_is_scheduled_for_its_own():
    with engine(environ={}, change=setting("config.cache_config.cache_dtype", "fp8")) as running:
        running.builder.kv_cache_dtype = torch.bfloat16  # as its spec would say
        build(running, batch(*DECODES))
        assert running.schedules.call_args.kwargs["qkv_dtype"] == torch.bfloat16
        assert running.config.cache_config.cache_dtype == "fp8"
