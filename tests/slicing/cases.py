"""Inputs shared by the tests of every tile kernel."""

import torch


def random_qkv(
    query_len, context_len, *, lens=None, heads=4, kv_heads=2, size=32, value_size=None,
    dtype=torch.float32, device="cpu", seed=0,
):  # fmt: skip
    """Views of [B, S, H, D] as engines pass them, with NaN in the context beyond `lens`."""
    generator = torch.Generator().manual_seed(seed)
    batch = 1 if lens is None else len(lens)

    def draw(tokens, count, width):
        tensor = torch.randn(batch, tokens, count, width, generator=generator)
        return tensor.to(device, dtype).transpose(1, 2)

    query = draw(query_len, heads, size)
    key = draw(context_len + query_len, kv_heads, size)
    value = draw(context_len + query_len, kv_heads, value_size or size)
    for i, real in enumerate(lens or ()):
        key[i, :, real:context_len] = value[i, :, real:context_len] = torch.nan
    return query, key, value
