"""This float64 attention follows the definition, and is the reference for every check."""

import torch

# FusedSDPA has wide error limits, because it rounds its scores and, in fp8, its probabilities. On
# the self-tests' inputs, a tile with a wrong weight or mask causes an error of 0.15 or more.
BF16_LIMIT, FP8_LIMIT = 0.02, 0.08


def reference_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    context_lens: torch.Tensor | None = None,
    *,
    scale: float | None = None,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
    rows: torch.Tensor | None = None,
    softcap: float | None = None,
) -> torch.Tensor:
    """Compute `sliced_attention` in float64 on the CPU, for all query rows or only `rows`."""
    batch, heads, query_len, head_size = query.shape
    context_len = key.shape[2] - query_len
    group = heads // key.shape[1]
    scale = head_size**-0.5 if scale is None else scale
    rows = torch.arange(query_len) if rows is None else rows
    query, key, value = query.cpu()[:, :, rows], key.cpu(), value.cpu()
    out = torch.empty(batch, heads, len(rows), value.shape[-1], dtype=torch.float64)
    for i in range(batch):
        real = context_len if context_lens is None else int(context_lens[i])
        kept = torch.cat([torch.arange(real), context_len + torch.arange(query_len)])
        distance = real + rows[:, None] - torch.arange(real + query_len)
        hidden = (distance < 0) | (distance >= (window or real + query_len))
        for head in range(heads):
            if head % group == 0:
                keys, values = (x[i, head // group, kept].double() for x in (key, value))
            scores = query[i, head].double() @ keys.T * scale
            if softcap:
                scores = softcap * (scores / softcap).tanh()
            scores.masked_fill_(hidden, -torch.inf)
            sink = -torch.inf if sinks is None else float(sinks[head])
            scores = torch.nn.functional.pad(scores, (0, 1), value=sink)
            out[i, head] = scores.softmax(-1)[:, :-1] @ values
    return out


def worst_head_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the largest relative L2 error of any head of [B, H, Q, D], or inf for a NaN.

    Cosine similarity would be too weak a test: an error of 0.19 can still score 0.9998.
    """
    actual, expected = actual.cpu().double(), expected.cpu().double()
    errors = (actual - expected).norm(dim=(2, 3)) / expected.norm(dim=(2, 3)).clamp_min(1e-300)
    return float(errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max())
