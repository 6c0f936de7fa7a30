import random

import pytest
import torch

from tests.slicing.cases import random_qkv
from vllm_kvslice.slicing.kernels.cpu import CpuKernel
from vllm_kvslice.slicing.merge import Partial
from vllm_kvslice.slicing.plan import plan_tiles
from vllm_kvslice.slicing.reference import reference_attention, worst_head_error
from vllm_kvslice.slicing.runner import run_plan


class Recorder(CpuKernel):
    """Records its calls, and answers `empty` for a row that sees no key."""

    def __init__(self, empty=torch.nan):
        self.empty, self.merges, self.masks, self.pointers = empty, [], [], []

    def attend(self, query, key, value, *, scale, mask=None, causal=False):
        self.pointers.append((query.data_ptr(), key.data_ptr()))
        if mask is not None:
            self.masks.append(mask)
        result, lse = super().attend(query, key, value, scale=scale, mask=mask, causal=causal)
        if mask is not None:
            empty = (mask < 0).all(-1)
            result = result.masked_fill(empty[..., None], torch.nan)
            lse = lse.masked_fill(empty, self.empty)
        return Partial(result, lse)

    def merge(self, total, part, out):
        self.merges.append(out is not None)
        return super().merge(total, part, out)


@pytest.mark.parametrize("seed", range(120))
def test_any_plan_gives_the_definitions_result(seed):
    rng = random.Random(seed)
    query_len, context_len = rng.randint(1, 30), rng.choice([0, rng.randint(1, 50)])
    proven = rng.choice([context_len, rng.randint(0, context_len)])
    lens = [rng.randint(proven, context_len) for _ in range(rng.randint(1, 3))]
    window = rng.choice([None, rng.randint(1, 60)])
    sinks = rng.choice([None, torch.tensor([-torch.inf, -1.0, 2.0, 6.0])])
    query, key, value = random_qkv(query_len, context_len, lens=lens, value_size=16, seed=seed)
    plan = plan_tiles(
        query_len, context_len, rng.randint(3, 24),
        causal_tiles=rng.choice([False, True]), min_context=proven, window=window,
    )  # fmt: skip
    kernel = Recorder(rng.choice([torch.nan, torch.inf, -torch.inf, 0.0]))
    kernel.merges_in_place = seed % 2
    lens = torch.tensor(lens)

    result = run_plan(plan, kernel, query, key, value, scale=0.3, context_lens=lens, sinks=sinks)

    expected = reference_attention(query, key, value, lens, scale=0.3, window=window, sinks=sinks)
    assert worst_head_error(result, expected) < 2e-6
    built = {mask.data_ptr(): mask.nbytes for mask in kernel.masks}
    assert sum(built.values()) == plan.mask_bytes(len(lens), itemsize=4)


@pytest.mark.parametrize("proven", [0, 12, 20])  # With 12 or more it runs forward.
@pytest.mark.parametrize("sinks", [None, torch.tensor([-torch.inf, -1.0, 2.0, 6.0])])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(("query_len", "window"), [(30, None), (12, None), (30, 17)])
def test_a_diagonal_in_subtiles_gives_the_same_result(proven, sinks, in_place, query_len, window):
    lens = [proven, 20]
    query, key, value = random_qkv(query_len, 20, lens=lens, value_size=16)
    options = {"min_context": proven, "window": window, "min_subtile": 3}
    plan, kernel = plan_tiles(query_len, 20, 12, causal_tiles=False, **options), Recorder()
    kernel.merges_in_place, lens = in_place, torch.tensor(lens)

    result = run_plan(plan, kernel, query, key, value, scale=0.3, context_lens=lens, sinks=sinks)

    expected = reference_attention(query, key, value, lens, scale=0.3, window=window, sinks=sinks)
    assert worst_head_error(result, expected) < 2e-6
    assert len(kernel.pointers) == len(plan.calls) > len(plan.tiles)
    built = {mask.data_ptr(): mask.nbytes for mask in kernel.masks}
    assert sum(built.values()) == plan.mask_bytes(2, itemsize=4)


@pytest.mark.parametrize("causal_tiles", [False, True])
def test_skipped_positions_are_never_read(causal_tiles):
    query, key, value = random_qkv(20, 45, lens=[27])
    plan = plan_tiles(20, 27, 8, causal_tiles=causal_tiles)
    result = run_plan(plan, Recorder(), query, key, value, scale=0.2, skipped=45 - 27)
    expected = reference_attention(query, key, value, torch.tensor([27]), scale=0.2)
    assert worst_head_error(result, expected) < 2e-6


@pytest.mark.parametrize(("chunk", "merges"), [(40, [True]), (20, [False, True])])
def test_only_the_last_merge_writes_the_output_and_nothing_is_copied(chunk, merges):
    query, key, value = random_qkv(10, 40)
    plan, kernel = plan_tiles(10, 40, chunk, causal_tiles=True), Recorder()
    kernel.merges_in_place = True
    run_plan(plan, kernel, query, key, value, scale=1)
    assert kernel.merges == merges
    assert kernel.pointers[-1] == (query.data_ptr(), key.data_ptr())


def test_a_padded_plan_without_lengths_is_refused():
    query, key, value = random_qkv(4, 8)
    plan = plan_tiles(4, 8, 4, causal_tiles=False, min_context=4)
    with pytest.raises(ValueError, match="needs context_lens"):
        run_plan(plan, CpuKernel(), query, key, value, scale=1)
