"""This module describes the cases and results of `kvslice bench layer`, without torch."""

import math
from dataclasses import dataclass

from vllm_kvslice.backends.recent import SUBSTITUTE
from vllm_kvslice.formats import CacheFormat

# A figure is of stock vLLM's kernel, of the path that the router picks, or of one that it does not.
PEER, ROUTED, ALTERNATIVE = "peer", "routed", "alternative"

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
    window: int | None = None

    def __str__(self) -> str:
        window = f", window {self.window}" if self.window else ""
        return f"{self.heads}/{self.kv_heads} x {self.head_size}{window}"


@dataclass(frozen=True)
class Batch:
    """Each request has one of the prefixes, and then `shortest` to `longest` keys of its own."""

    requests: int
    query_len: int
    shortest: int
    longest: int
    prefixes: int = 1
    prefix_len: int = 0
    is_decode: bool = True  # In a decode, any tokens after the first are a draft to verify.


@dataclass(frozen=True)
class Case:
    """A case is one step on one layer."""

    layer: str
    step: str
    shape: Shape
    batch: Batch
    is_held_out: bool = False  # Kernels must not be tuned on such a case.


@dataclass(frozen=True)
class Options:
    caches: tuple[CacheFormat, ...]
    compact_peer: CacheFormat  # Beside a compact cache, FlashAttention reads this format.
    chunk_sizes: tuple[int, ...] = ()
    all_paths: bool = False  # The paths that the router does not pick are timed too.
    is_timed: bool = True

    def caches_for(self, shape: Shape) -> list[CacheFormat]:
        """Return the formats that a server gives this layer, under each of `caches`."""
        used = (SUBSTITUTE if shape.window and x.recent_tokens else x for x in self.caches)
        return list(dict.fromkeys(used))

    def peer_of(self, cache: CacheFormat) -> CacheFormat:
        return cache if cache.vllm_can_read else self.compact_peer


@dataclass
class Figure:
    """A figure is what one kernel did in one case. A wrong result is not timed."""

    cache: str
    kernel: str
    role: str  # This is PEER, ROUTED or ALTERNATIVE.
    error: float = math.inf  # This is the worst head's distance from float64.
    failure: str | None = None
    microseconds: float | None = None
    speed: float | None = None  # This is the peer's time over this kernel's.
    bytes: int | None = None  # The step reads this many distinct bytes.
    limit_microseconds: float | None = None
    planner_microseconds: float | None = None
