"""Decode attention is no further from float64 than FlashAttention 3 is, on the same steps."""

import random

import pytest
import torch

from tests.ops.steps import DTYPES, FP8, Row, Step, on_prefix

pytestmark = pytest.mark.gpu


def flash_attention(step):
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    cache = step.cache.float().nan_to_num().to(step.dtype)  # It would let unused NaNs through.
    descales = {
        f"{name}_descale": step.options[f"{name}_scale"].expand(len(step.rows), step.kv_heads)
        for name in ("qkv" if step.dtype == FP8 else "")
    }
    return flash_attn_varlen_func(
        step.query,
        *cache.chunk(2, dim=-1),
        max_seqlen_q=max(row.tokens for row in step.rows),
        cu_seqlens_q=step.query_starts,
        max_seqlen_k=max(row.length for row in step.rows),
        seqused_k=step.seq_lens,
        block_table=step.table,
        causal=True,
        window_size=(step.window - 1, 0) if step.window else (-1, -1),
        softcap=step.softcap,
        s_aux=step.options.get("sinks"),
        fa_version=3,
        **descales,
    )


@pytest.mark.parametrize("seed", range(36))
@pytest.mark.parametrize("shares", [False, True])
def test_the_error_is_no_larger(seed, shares):
    rng = random.Random(seed)
    dtype, tokens, group = DTYPES[seed % 3], rng.choice([1, 1, 3, 8]), rng.choice([1, 4, 8, 12, 32])
    rows = [Row(rng.randint(8, 4000), rng.randint(1, tokens)) for _ in range(24)]
    step = Step(
        "cuda",
        on_prefix(48, 200, 100, tokens) if shares else rows,
        dtype,
        group=group,
        size=rng.choice([64, 128, 256]),
        window=rng.choice([None, None, 1000]),
        sinks=rng.choice([None, None, torch.bfloat16]) if dtype == torch.bfloat16 else None,
        softcap=rng.choice([0.0, 0.0, 30.0]),
        sharpness=rng.choice([1, 3]),
    ).fill()
    exact, _ = step.exact()
    ours, theirs = (
        float((out - exact).norm() / exact.norm()) for out in (step.run()[0], flash_attention(step))
    )
    print(f"{ours:.5f}, which is {ours / theirs:.3f} of FlashAttention 3's")
    if dtype == FP8:
        assert ours <= min(theirs, 0.005)
    elif shares:
        assert ours <= 1.1 * theirs
    else:
        # With more than 32 rows both round their weights once, so the errors differ by chance.
        assert ours <= (1.02 if tokens * group > 32 else 1) * theirs


@pytest.mark.parametrize("seed", range(16))
def test_nor_is_it_for_long_and_ragged_queries(seed):
    rng = random.Random(seed)
    tokens = [rng.randint(1, rng.choice([32, 200, 1500])) for _ in range(6)] + [300]
    step = Step(
        "cuda",
        [Row(each + rng.choice([0, 300, 4000]), each) for each in tokens],
        DTYPES[seed % 2],
        group=rng.choice([1, 4, 12]),
        size=rng.choice([64, 128, 256]),
        window=rng.choice([None, None, 1000]),
        softcap=rng.choice([0.0, 0.0, 30.0]),
    ).fill()
    exact, _ = step.exact()
    ours, theirs = ((out - exact).norm() for out in (step.run()[0], flash_attention(step)))
    assert ours <= 1.02 * theirs
