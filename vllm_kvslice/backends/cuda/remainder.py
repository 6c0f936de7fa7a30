"""FlashAttention 3 for the requests that our paths leave over in a step.

Such a step makes two attention calls a layer, and is often too large for a CUDA graph, so the host
bounds it. vLLM's `forward` prepares for every feature, which costs the host as much as our own call
does. A layer and a step that one of our paths has accepted have none but the features below.
"""

from typing import Any

import torch
from vllm.v1.attention.backends import fa_utils


def attend(
    metadata: Any,  # vLLM's, for these requests alone
    layer: Any,
    query: torch.Tensor,  # [T, H, D], of these requests; fp8 if the cache is
    kv_cache: torch.Tensor,
    output: torch.Tensor,
) -> None:
    impl, descales = layer.impl, {}
    if query.itemsize == 1:
        shape = len(metadata.query_start_loc) - 1, impl.num_kv_heads
        scales = zip("qkv", impl.scales(layer), strict=True)
        descales = {f"{name}_descale": scale.expand(shape) for name, scale in scales}
    key_cache, value_cache = impl.halves(kv_cache)
    fa_utils.flash_attn_varlen_func(
        q=query,
        k=key_cache,
        v=value_cache,
        out=output,
        cu_seqlens_q=metadata.query_start_loc,
        max_seqlen_q=metadata.max_query_len,
        seqused_k=metadata.seq_lens,
        max_seqlen_k=metadata.max_seq_len,
        block_table=metadata.block_table,
        scheduler_metadata=metadata.scheduler_metadata,
        num_splits=metadata.max_num_splits,
        softmax_scale=impl.scale,
        causal=True,
        window_size=list(impl.sliding_window),
        softcap=impl.logits_soft_cap,
        s_aux=impl.sinks,
        fa_version=3,
        **descales,
    )
