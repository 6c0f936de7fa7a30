"""The router and the slicing rules, on plain facts."""

import random
from dataclasses import replace

import pytest

from vllm_kvslice import formats, settings
from vllm_kvslice.backends.cuda.router import Router, calls
from vllm_kvslice.backends.cuda.step import Batch
from vllm_kvslice.backends.cuda.support.features import Engine, LayerKind, Reason
from vllm_kvslice.backends.cuda.support.slicing import DEFAULT_CHUNK_SIZE
from vllm_kvslice.backends.cuda.support.verdicts import Support

PREFILL = {settings.PREFILL: "1"}


def support(environ, longest=40000):
    return Support(settings.load(environ), Engine(8192, longest, 256), LayerKind(32, 8, 128))


def divide(supported, queries, lengths):
    batch = Batch(queries, lengths)
    return list(calls(batch, Router(supported).route(batch)))


def test_slicing_is_off_unless_asked_for():
    assert support(PREFILL).allows("slice") and not support({}).allows("slice")
    assert not support(PREFILL | {settings.PREFILL_THRESHOLD: "0"}).allows("slice")


@pytest.mark.parametrize(
    ("environ", "rules"),
    [
        ({settings.SLICE_THRESHOLD: "1K", settings.SLICE_CHUNK_SIZE: "2K"}, (1024, 2048)),
        ({settings.PREFILL_THRESHOLD: "1K", settings.PREFILL_CHUNK_SIZE: "2K"}, (1024, 2048)),
        (
            {settings.SLICE_THRESHOLD: "1K", settings.PREFILL_THRESHOLD: "4K"},
            (4096, DEFAULT_CHUNK_SIZE),
        ),
    ],
)
def test_cudas_variables_win_over_gaudis_which_still_count(environ, rules):
    found = support(environ | {settings.SLICE_ENABLED: "1"})
    assert found.allows("slice") and (found.slicing.threshold, found.slicing.chunk_size) == rules
    assert not support({settings.SLICE_ENABLED: "1", settings.PREFILL: "0"}).allows("slice")


def test_the_workspace_is_bounded_by_the_chunk_the_budget_and_the_model():
    default = support(PREFILL).slicing
    small = support(PREFILL | {settings.PREFILL_CHUNK_SIZE: "1024"}).slicing
    assert (default.workspace_tokens, default.may_merge) == (40064, False)
    assert (small.workspace_tokens, small.may_merge) == (8320, True)


def test_only_a_chunk_size_that_was_asked_for_leads_to_a_merge():
    longest, batch = 3 * DEFAULT_CHUNK_SIZE, ([4096] * 2, [DEFAULT_CHUNK_SIZE + n for n in (0, 1)])
    default = support(PREFILL, longest)
    small = support(PREFILL | {settings.PREFILL_CHUNK_SIZE: "32K"}, longest)
    assert [path for path, _ in divide(default, *batch)] == ["slice", "stock"]
    assert divide(small, *batch) == [("slice", range(2))]
    assert "not sliced beyond" in default.verdicts["slice"].caveat
    assert "once more" in small.verdicts["slice"].caveat
    assert support(PREFILL).verdicts["slice"].caveat is None


def test_decodes_and_short_prefills_stay_together():
    assert divide(support(PREFILL), [1, 1, 5000, 100, 0], [30000, 9, 20000, 30000, 0]) == [
        ("stock", range(2)),
        ("slice", range(2, 3)),
        ("stock", range(3, 5)),
    ]


def test_each_segment_says_which_path_declined_it_and_why():
    batch = Batch([1, 1, 5000, 100, 1, 3000], [9, 9, 20000, 30000, 9, 3000])
    segments = Router(support({settings.FAST: "1"})).route(batch)
    assert [(path, own, by, why and why.label) for path, own, by, why in segments] == [
        ("stock", range(2), "decode", "mixed_step"),
        ("slice", range(2, 3), None, None),
        ("stock", range(3, 4), "slice", "short_prefill"),
        ("stock", range(4, 5), "decode", "behind_prefill"),
        ("stock", range(5, 6), "slice", "short_prefill"),
    ]


@pytest.mark.parametrize("cache", [formats.BFLOAT16, formats.INT8], ids=lambda cache: cache.name)
def test_every_request_is_in_exactly_one_segment(cache):
    rng, seen = random.Random(0), set()
    supported = support({settings.FAST: "1", settings.PREFILL_THRESHOLD: "100"})
    router = Router(replace(supported, kind=replace(supported.kind, format=cache)))
    for _ in range(300):
        queries = [rng.choice((0, 1, 1, 8, 24, 25, 600)) for _ in range(rng.randint(1, 8))]
        lengths = [query + rng.choice((0, 75, 19000)) for query in queries]
        segments = router.route(Batch(queries, lengths))
        assert [i for each in segments for i in each.requests] == list(range(len(queries)))
        for path, own, _, reason in segments:
            if path == "slice" and cache.vllm_can_read:
                assert all(queries[i] >= 25 and lengths[i] >= 100 for i in own)
            assert path != "decode" or own.start == 0
            assert path != "stock" or reason
        seen.add(frozenset(each.path for each in segments))
    assert max(seen, key=len) == {"decode", "slice", *["stock"] * cache.vllm_can_read}


def test_a_start_up_check_derives_new_verdicts_and_changes_none():
    before = support({settings.FAST: "1"})
    after = before.without("decode", Reason("slower", "it is slower"))
    assert before.allows("share") and not after.allows("share")
    with pytest.raises(TypeError):
        before.verdicts["decode"] = after.verdicts["decode"]


def test_heads_of_512_take_only_what_reads_its_keys_once():
    def on(size, decode_len=1):
        engine = Engine(8192, 40000, 256, decode_len=decode_len)
        return Support(settings.load({settings.FAST: "1"}), engine, LayerKind(16, 2, size))

    mixed = [1, 1, 20], [30000, 30000, 100]
    assert [path for path, _ in divide(on(256), *mixed)] == ["decode"]
    assert [path for path, _ in divide(on(512), *mixed)] == ["decode", "stock"]
    assert on(512, 2).allows("decode") and on(256, 16).allows("decode")
    assert on(512, 3).verdicts["decode"].label == "long_drafts"
