"""This module lists the published layers and the steps of `--models`, and sums up their figures."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import geometric_mean
from typing import Any

from vllm_kvslice.bench.layer_steps import ROUTED, Batch, Case, Figure, Shape

K = 1024
# Each layer is one rank's query heads, KV heads, head size and window. A suffix such as `-tp4`
# gives the number of ranks.
_TUNED_LAYERS = {
    "qwen3-4b": (32, 8, 128, None),
    "llama-70b-tp4": (16, 2, 128, None),
    "minimax-tp4": (12, 2, 128, None),
    "glm-4.7-tp8": (12, 1, 128, None),
    "nemotron-tp2": (16, 1, 128, None),
    "qwen3.5-27b": (24, 4, 256, None),
    "qwen3.5-35b": (16, 2, 256, None),
    "gpt-oss": (64, 8, 64, None),
    "gpt-oss-window": (64, 8, 64, 128),
    "gemma-4-window": (16, 8, 256, K),
}
# No prefix, context or prefill ends at the edge of a block or tile, which would flatter a kernel.
_TUNED_STEPS = {
    "8x64K": Batch(8, 1, 1, 64 * K),
    "64x12K": Batch(64, 1, 1, 12 * K),
    "256x1.5K": Batch(256, 1, 1, 1536),
    "64x2K@8K": Batch(64, 1, 1, 2 * K, prefix_len=8209),
    "8x64K:4": Batch(8, 4, 1, 64 * K),
    "64x12K:4": Batch(64, 4, 1, 12 * K),
    "64x2K@8K:4": Batch(64, 4, 1, 2 * K, prefix_len=8209),
    "128+40K": Batch(1, 123, 41121, 41121, is_decode=False),
    "512+40K": Batch(1, 507, 41505, 41505, is_decode=False),
    "4K+12K": Batch(1, 4091, 16417, 16417, is_decode=False),
}
# These are not for tuning. They show whether a gain on the others is a general one.
_HELD_OUT_LAYERS = {
    "qwen2.5-7b": (28, 4, 128, None),
    "llama-3.2-1b": (32, 8, 64, None),
    "gemma-2-9b-window": (16, 8, 256, 4 * K),
}
_HELD_OUT_STEPS = {
    "27x5K": Batch(27, 1, 1, 5 * K),
    "90x1K@3x3K:3": Batch(90, 3, 1, K, prefixes=3, prefix_len=3001),
    "300+9K": Batch(1, 300, 9531, 9531, is_decode=False),
}
LAYERS, STEPS = _TUNED_LAYERS | _HELD_OUT_LAYERS, _TUNED_STEPS | _HELD_OUT_STEPS


def cases(layers: Iterable[str], steps: Sequence[str], block_size: int) -> list[Case]:
    found = []
    for layer in layers:
        heads, kv_heads, size, window = LAYERS[layer]
        shape = Shape(heads, kv_heads, size, block_size, window)
        for step in steps:
            is_held_out = layer in _HELD_OUT_LAYERS or step in _HELD_OUT_STEPS
            found.append(Case(layer, step, shape, STEPS[step], is_held_out))
    return found


def summary(results: Iterable[tuple[Case, Sequence[Figure]]]) -> dict[str, list[dict[str, Any]]]:
    """Return each step's geometric mean over the layers without a window, and the worst decode.

    Only the paths that the router picks count, and held-out cases are summed up apart.
    """
    by_step: dict[tuple[str, bool, str], list[float]] = defaultdict(list)
    decodes: dict[tuple[str, bool], list[tuple[float, str, str]]] = defaultdict(list)
    for case, figures in results:
        for figure in figures:
            if figure.role != ROUTED or figure.speed is None:
                continue
            if not case.shape.window:
                by_step[figure.cache, case.is_held_out, case.step].append(figure.speed)
            if case.batch.is_decode:
                cell = figure.speed, case.layer, case.step
                decodes[figure.cache, case.is_held_out].append(cell)
    means = [
        {"cache": cache, "is_held_out": is_held_out, "step": step}
        | {"speed": geometric_mean(speeds), "layers": len(speeds)}
        for (cache, is_held_out, step), speeds in by_step.items()
    ]
    worst = [
        {"cache": cache, "is_held_out": is_held_out, "cases": len(cells)}
        | dict(zip(("speed", "layer", "step"), min(cells), strict=True))
        for (cache, is_held_out), cells in decodes.items()
    ]
    return {"means": means, "worst_decodes": worst}
