"""This module lists the shapes that `kvslice bench write` measures, without importing torch."""

import random
from dataclasses import dataclass

CACHE_BYTES = 4 * 2**30


@dataclass(frozen=True)
class Case:
    # The layout is "flash" (K and V share a row, as in vLLM's cache), "flash-split" (K and V are
    # separate tensors) or "paged".
    layout: str
    tokens: int
    # With "run", the tokens fill whole blocks, which lie in random order. "offset" is the same but
    # starts inside a block. With "scatter", each token has a random slot.
    slots: str
    heads: int = 8
    head_size: int = 128
    block_size: int = 16
    dtype: str = "bfloat16"
    kv_cache_dtype: str = "auto"
    blocks: int | None = None  # None means as many as fill CACHE_BYTES.
    host_timed: bool = False  # If set, the host's clock times one graph replay and a sync.


def _targets() -> list[Case]:
    """Return the shapes of the documented figures. Most lengths are not a power of two."""
    return [
        *(Case("flash", tokens, "scatter") for tokens in (1, 7, 32, 100, 256)),
        *(Case("flash", tokens, "run") for tokens in (2048, 3001, 8192, 9037, 32771)),
        *(Case("flash", tokens, "run", kv_cache_dtype="fp8") for tokens in (8192, 9037, 32771)),
        *(Case("paged", tokens, "scatter") for tokens in (1, 32, 100, 256)),
        *(Case("paged", t, slots) for slots in ("run", "offset") for t in (8192, 9037, 32771)),
        Case("paged", 8192, "run", kv_cache_dtype="fp8"),
        *(Case("paged", t, "scatter", heads=32, blocks=16384) for t in (65536, 60001)),
    ]


def _models() -> list[Case]:
    """Return decodes and prefills for the KV heads of Qwen3-4B, Llama-3.2-1B, Qwen2.5-7B,
    Gemma-3-27B, Llama-2-13B, and Llama-3-70B on eight GPUs."""
    heads = ((8, 128), (8, 64), (4, 128), (16, 128), (40, 128), (1, 128))
    steps = ((1, "scatter"), (64, "scatter"), (8192, "run"))
    return [Case("flash", tokens, slots, *shape) for shape in heads for tokens, slots in steps]


def _pr25955() -> list[Case]:
    """Return the cases of vLLM's pull request 25955, which are timed by its method."""
    return [
        Case("paged", 2**power, "scatter", heads=128, blocks=16384, host_timed=True)
        for power in range(1, 17)
    ]


def _sweep() -> list[Case]:
    """Return a fixed sample of shapes and dtypes, each from one token to a prefill."""
    pick = random.Random(0).choice
    cases = []
    for layout in ("flash", "paged", "flash-split", "paged") * 8:
        heads, head_size = pick((1, 2, 4, 8, 32, 40, 128)), pick((64, 80, 96, 128, 192, 256, 576))
        shape = (heads, head_size, pick((16, 32, 64, 128)))
        types = (
            pick(("bfloat16", "float16", "float32")),
            pick(("auto", "auto", "fp8", "fp8_e5m2")),
        )
        steps = (
            (1, "scatter"),
            (pick((9, 37, 70)), "scatter"),
            (pick((300, 700)), "scatter"),
            (1500, "offset"),
        )
        cases += [Case(layout, tokens, slots, *shape, *types) for tokens, slots in steps]
    return cases


PRESETS = {"targets": _targets, "models": _models, "pr25955": _pr25955, "sweep": _sweep}
