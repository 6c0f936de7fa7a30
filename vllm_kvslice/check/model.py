"""This module combines `explain`'s verdicts on a model's layers with their speed on this GPU."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from vllm_kvslice import formats
from vllm_kvslice.backends.cuda.support.speed import SLOWER, DecodeTimes
from vllm_kvslice.backends.cuda.support.verdicts import DECODE, SHARE, TITLES, Verdict
from vllm_kvslice.check import plain_layer
from vllm_kvslice.check.flags import Flags
from vllm_kvslice.settings import Settings

Layers = Sequence[Mapping[str, Any]]  # as in `kvslice explain --json`


def flags_of(explained: Mapping[str, Any], defaults: Flags) -> Flags:
    """Return the engine's limits, with the heads of its commonest kind of layer."""
    engine, layers = explained["engine"], explained["layers"]
    names = "block_size", "max_num_batched_tokens", "max_model_len", "dtype", "cache_dtype"
    flags = replace(defaults, **{name: engine[name] for name in names if name in engine})
    shaped = [layer for layer in layers if layer["query_heads"] and layer["head_size"]]
    return _for_layer(flags, max(shaped, key=lambda layer: layer["count"])) if shaped else flags


def _for_layer(flags: Flags, layer: Mapping[str, Any]) -> Flags:
    return replace(
        flags,
        heads=layer["query_heads"],
        kv_heads=layer["kv_heads"] or layer["query_heads"],
        head_size=layer["head_size"],
        window=layer["window"],
        cache_dtype="auto" if flags.cache_dtype in formats.COMPACT else flags.cache_dtype,
        backend=layer["backend"],
        flash_attention=layer.get("flash_attention"),
    )


def judge(
    settings: Settings, flags: Flags, layers: Layers, is_timed: bool
) -> tuple[dict[str, Verdict], DecodeTimes | None]:
    """Return the verdicts, and the slowest kind's times. A path is on if it serves any layer."""
    kinds, timings = [], []
    for layer in layers:
        verdicts = {
            n: Verdict(path["active"], path["reason"]) for n, path in layer["paths"].items()
        }
        # vLLM cannot read a compact cache, so there is nothing to compare our speed with.
        if is_timed and layer["paths"][DECODE]["available"] and not layer.get("compact"):
            plain, times = plain_layer.judge(settings, _for_layer(flags, layer), is_timed)
            timings += [times] if times else []
            for name in (DECODE, SHARE):
                if verdicts[name].active and plain[name].label == SLOWER:
                    verdicts[name] = plain[name]
        kinds.append((layer["count"], verdicts))
    slowest = max(timings, key=lambda times: times.ours / times.stock, default=None)
    return dict(_over_all_layers(kinds)), slowest


def _over_all_layers(kinds: list[tuple[int, dict[str, Verdict]]]) -> Iterator[tuple[str, Verdict]]:
    total = sum(count for count, _ in kinds)
    for name in TITLES:
        served = [(count, each[name]) for count, each in kinds if each[name].active is not False]
        if served:
            where = f"in {sum(count for count, _ in served)} of {total} layers"
            yield name, Verdict(True, f"{where}, {served[0][1].reason}")
        else:
            reasons = dict.fromkeys(each[name].reason for _, each in kinds)
            yield name, Verdict(False, "; ".join(reasons) or "the model has no attention layer")
