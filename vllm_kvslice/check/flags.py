"""This module describes the server that `kvslice check` is asked about."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Flags:
    """These are the limits of `vllm serve` on which our defaults depend, and one rank's heads."""

    block_size: int
    max_num_batched_tokens: int
    max_model_len: int
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    # These come only from a model. None leaves the choice to vLLM.
    window: int | None = None
    backend: str | None = None
    flash_attention: int | None = None
    dtype: str = "bfloat16"
    cache_dtype: str = "auto"
