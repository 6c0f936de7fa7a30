"""This module describes the steps that `kvslice bench layer` times, without importing torch."""

from dataclasses import dataclass

# Each line is query heads, KV heads, head size, window, and the steps in that shape.
SURVEY = (
    (32, 8, 128, None, "1x320 1x2K 1x8K:4 32x320 32x4K 16x1-16K 256x1-2K 512x1-1K 2Kx1-512"),
    (32, 8, 128, None, "32x1-8K:4 32x1-8K:8 32x1-8K:16"),
    (8, 1, 128, None, "1x100K"),
    (64, 4, 128, None, "128x1-4K 64x1-8K:4"),
    (96, 8, 128, None, "64x1-4K 32x1-8K:8"),
    (32, 1, 128, None, "128x1-16K"),
    (32, 32, 128, None, "32x1-2K"),
    (16, 2, 256, None, "1x32K 64x1-16K 32x1-16K:3"),
    (16, 8, 256, 1024, "64x4K"),
    (64, 8, 64, None, "64x1-8K"),
    (64, 8, 64, 128, "128x1K"),
    (32, 8, 128, None, "128x1-512@8K 32x1-512@32K 256x1-256@1K 256x1-512@16x4K 256x1-2K@32x2K"),
    (16, 4, 256, None, "128x1-512@8K"),
)


@dataclass(frozen=True)
class Shape:
    heads: int
    kv_heads: int
    head_size: int
    block_size: int
    fp8: bool
    window: int | None = None
    # Only our kernels use this format. FlashAttention still reads 16 bits.
    compact: str | None = None


@dataclass(frozen=True)
class Batch:
    """Each request has one of the prefixes, and then `shortest` to `longest` keys of its own."""

    requests: int
    query_len: int
    shortest: int
    longest: int
    prefixes: int = 1
    prefix_len: int = 0
    is_decode: bool = True  # If false, sliced prefill serves the batch.
