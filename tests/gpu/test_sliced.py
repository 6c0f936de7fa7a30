"""Sliced prefill over a paged cache, against float64 and FlashAttention's own paged call."""

import pytest
import torch

from vllm_kvslice import formats
from vllm_kvslice.backends.cuda.step import Step
from vllm_kvslice.backends.cuda.support.features import Engine, LayerKind
from vllm_kvslice.backends.cuda.support.verdicts import Support
from vllm_kvslice.settings import Settings

pytestmark = pytest.mark.gpu
HEADS, KV_HEADS, SIZE, BLOCK = 8, 2, 128, 16


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
@pytest.mark.parametrize(("query_len", "context"), [(1000, 0), (700, 300), (1500, 5), (513, 6000)])
def test_error_and_memory(dtype, query_len, context):
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    from vllm_kvslice.backends.cuda import prefill, speedcheck

    torch.manual_seed(0)
    length, scale, fp8 = query_len + context, SIZE**-0.5, dtype.itemsize == 1
    query = (torch.randn(query_len, HEADS, SIZE, device="cuda") * 2).to(dtype)
    table = torch.randperm(500, device="cuda").int()[None, : -(-length // BLOCK)]
    cache = torch.full((500, BLOCK, KV_HEADS, 2 * SIZE), torch.nan, device="cuda")
    tokens = torch.arange(length, device="cuda")
    rows = torch.randn(length, KV_HEADS, 2 * SIZE, device="cuda").to(dtype).float()
    cache[table[0, tokens // BLOCK], tokens % BLOCK] = rows
    caches = cache.to(dtype).chunk(2, dim=-1)
    scales = [torch.tensor(s if fp8 else 1.0, device="cuda") for s in (0.9, 1.2, 0.5)]

    keys, values = rows.double().repeat_interleave(HEADS // KV_HEADS, 1).chunk(2, dim=-1)
    scores = torch.einsum("qhd,khd->hqk", query.double(), keys) * scale * scales[0] * scales[1]
    scores.masked_fill_(tokens > tokens[context:, None], -torch.inf)
    exact = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values) * scales[2]

    stock = flash_attn_varlen_func(
        query,
        *caches,
        max_seqlen_q=query_len,
        cu_seqlens_q=torch.tensor([0, query_len], device="cuda").int(),
        max_seqlen_k=length,
        seqused_k=torch.tensor([length], device="cuda").int(),
        block_table=table,
        causal=True,
        fa_version=3,
        num_splits=1,  # As for any prefill that is long enough to fill the GPU.
        **{
            f"{n}_descale": s.expand(1, KV_HEADS) for n, s in zip("qkv", scales, strict=True) if fp8
        },
    )
    kind = LayerKind(HEADS, KV_HEADS, SIZE, format=formats.BY_NAME[str(dtype).split(".")[1]])
    support = Support(Settings(prefill_chunk_size=1024), Engine(query_len, length), kind)
    step = Step(speedcheck.uniform_batch(table, query_len, length))
    call = prefill.PrefillCall(step, step.requests, support)
    slices = len(call.groups[0].slices)
    ours = torch.empty_like(stock)

    def peak(work):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        work()
        return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

    given = {f"{name}_scale": s for name, s in zip("qkv", scales, strict=True) if fp8}
    used = peak(lambda: call.launch(ours, query, *caches, scale=scale, **given))
    assert used <= peak(lambda: prefill.claim_memory(support, query, ours))

    def error(result):
        return (result - exact).norm(dim=(0, 2)) / exact.norm(dim=(0, 2))

    print(f"{slices} slices: {error(ours).max():.5f}, paged {error(stock).max():.5f}")
    # FlashAttention rounds each slice's result, so a merge makes three roundings of two.
    allowed = 1.02 if slices == 1 else 1.4
    assert (error(ours) <= allowed * error(stock)).all()
