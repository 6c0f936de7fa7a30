"""The dispatcher and the slicing rules, on plain facts."""

import random
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch

from vllm_kvslice import settings
from vllm_kvslice.backends.cuda.dispatch import Dispatcher, Segment
from vllm_kvslice.backends.cuda.step import Step
from vllm_kvslice.backends.cuda.support.features import Engine, LayerKind
from vllm_kvslice.backends.cuda.support.slicing import DEFAULT_CHUNK_SIZE
from vllm_kvslice.backends.cuda.support.verdicts import Support

PREFILL = {settings.PREFILL: "1"}


def support(environ, longest=40000):
    return Support(settings.load(environ), Engine(8192, longest, 256), LayerKind(32, 8, 128))


def step(queries, lengths):
    common = SimpleNamespace(
        num_reqs=len(queries),
        num_actual_tokens=sum(queries),
        max_query_len=max(queries),
        max_seq_len=max(lengths),
        query_start_loc_cpu=torch.tensor([0, *accumulate(queries)]),
        seq_lens_cpu_upper_bound=torch.tensor(lengths),
    )
    return Step(common)


def divide(supported, queries, lengths):
    return Dispatcher(supported, "layers").divide(step(queries, lengths))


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
    assert (default.longest_slice, default.may_merge) == (40000, False)
    assert (small.longest_slice, small.may_merge) == (8192, True)


def test_only_a_chunk_size_that_was_asked_for_leads_to_a_merge():
    longest, batch = 3 * DEFAULT_CHUNK_SIZE, ([4096] * 2, [DEFAULT_CHUNK_SIZE + n for n in (0, 1)])
    default = support(PREFILL, longest)
    small = support(PREFILL | {settings.PREFILL_CHUNK_SIZE: "32K"}, longest)
    assert [path for path, _ in divide(default, *batch)] == ["slice", "stock"]
    assert [path for path, _ in divide(small, *batch)] == ["slice", "slice"]
    assert "not sliced beyond" in default.verdicts["slice"].caveat
    assert "once more" in small.verdicts["slice"].caveat
    assert support(PREFILL).verdicts["slice"].caveat is None


def test_decodes_and_short_prefills_stay_together():
    assert divide(support(PREFILL), [1, 1, 5000, 100, 0], [30000, 9, 20000, 30000, 0]) == [
        Segment("stock", range(2)),
        Segment("slice", range(2, 3)),
        Segment("stock", range(3, 5)),
    ]


def test_every_request_is_in_exactly_one_segment():
    rng, seen = random.Random(0), set()
    supported = support({settings.FAST: "1", settings.PREFILL_THRESHOLD: "100"})
    for _ in range(300):
        queries = [rng.choice((0, 1, 1, 8, 24, 25, 600)) for _ in range(rng.randint(1, 8))]
        lengths = [query + rng.choice((0, 75, 9000)) for query in queries]
        segments = divide(supported, queries, lengths)
        assert [row for _, rows in segments for row in rows] == list(range(len(queries)))
        for path, rows in segments:
            if path == "slice":
                assert len(rows) == 1 and queries[rows[0]] >= 25 and lengths[rows[0]] >= 100
            assert path != "decode" or rows.start == 0
        seen.add(frozenset(path for path, _ in segments))
    assert frozenset({"decode", "slice", "stock"}) in seen


def test_heads_of_512_take_only_what_reads_its_keys_once():
    def on(size, decode_len=1):
        engine = Engine(8192, 40000, 256, decode_len=decode_len)
        return Support(settings.load({settings.FAST: "1"}), engine, LayerKind(16, 2, size))

    mixed = [1, 1, 20], [30000, 30000, 100]
    assert [path for path, _ in divide(on(256), *mixed)] == ["decode"]
    assert [path for path, _ in divide(on(512), *mixed)] == ["decode", "stock"]
    assert on(512, 2).allows("decode") and on(256, 16).allows("decode")
    assert on(512, 3).verdicts["decode"].label == "long_drafts"
