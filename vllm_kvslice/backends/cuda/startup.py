"""Settles the verdicts around vLLM's warm-up, and then says them in the log and the metrics."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from vllm_kvslice import log, metrics, settings
from vllm_kvslice.backends import ranks
from vllm_kvslice.backends.cuda import facts, private
from vllm_kvslice.backends.cuda.adapters import support_of
from vllm_kvslice.backends.cuda.adapters.builder import KVSliceBuilder
from vllm_kvslice.backends.cuda.support.features import LayerKind
from vllm_kvslice.backends.cuda.support.speed import DecodeTimes
from vllm_kvslice.backends.cuda.support.verdicts import (
    DECODE,
    FUSION,
    NO_WRITE,
    OFF,
    TITLES,
    VARIABLES,
    Support,
    Verdict,
)

_NOT_MATCHED = Verdict(
    False,
    "it needs a model that torch.compile traces, with RoPE right before attention",
    "no_match",
)


@contextmanager
def warm_up(config: Any) -> Iterator[None]:
    layers = config.compilation_config.static_forward_context.values()
    ours = [(support, layer) for layer in layers if (support := support_of(layer))]
    supports = list(dict.fromkeys(support for support, _ in ours))
    if cause := facts.mixed_graphs(config.compilation_config):
        for support in supports:
            support.meet_mixed_graphs(cause)
    if settings.load().decode:  # on every rank alike, since they wait for each other
        _compare_speeds(config, [support for support in supports if support.allows(DECODE)])
    KVSliceBuilder.is_warming_up = True
    try:
        yield
    finally:
        KVSliceBuilder.is_warming_up = False
    _announce([_as_it_ran(support, layer) for support, layer in ours])


def _compare_speeds(config: Any, supports: Sequence[Support]) -> None:
    own = {support.kind: times for support in supports if (times := _time(support))}
    everyone: dict[LayerKind, list[DecodeTimes]] = defaultdict(list)
    for rank in ranks.gather(config, own):
        for kind, result in rank.items():
            everyone[kind].append(result)
    for support in (support for support in supports if support.kind in everyone):
        times = DecodeTimes.mean(everyone[support.kind])
        by_kernel = {"kvslice": times.ours, times.backend: times.stock}
        metrics.publish_decode_times(str(support.kind), by_kernel)
        log.info_once(f"{times}, for layers with {support.kind}")
        times.judge(support)
    if own:
        torch.cuda.empty_cache()


def _time(support: Support) -> DecodeTimes | None:
    builder = KVSliceBuilder.newest.get(support)
    try:
        return builder.time_decodes(support) if builder else None
    except Exception as error:  # It runs vLLM's code on a step of our making.
        cause = str(error).partition("\n")[0] or type(error).__name__
        log.warning_once(f"decode attention stays on, but could not be timed: {cause}")
        return None


def _as_it_ran(support: Support, layer: Any) -> dict[str, Verdict]:
    """The profiling run has shown whether the layer's write was fused."""
    verdicts = dict(support.verdicts)
    if support.allows(FUSION):
        is_fused = private.impls(layer)[0].is_fused
        verdicts[FUSION] = Verdict(True, "") if is_fused else _NOT_MATCHED
    return verdicts


def _announce(layers: Sequence[dict[str, Verdict]]) -> None:
    total, lines = len(layers), []
    for name, title in TITLES.items():
        found = Counter(verdicts[name] for verdicts in layers)
        by_label = Counter(verdicts[name].label for verdicts in layers)
        metrics.publish_layers(name, by_label)
        for verdict, count in found.items():
            if verdict.caveat:
                log.warning_once(f"{title}: {verdict.caveat}")
            if not verdict.active and verdict.label not in (OFF, NO_WRITE):
                log.warning_once(
                    f"{title} is inactive in {count} of {total} layers because {verdict.reason}"
                )
        if active := by_label[""]:
            lines.append(title)
            if name in VARIABLES:
                state = "the write is fused" if name == FUSION else f"{title} is active"
                log.info_once(f"{state} in {active} of {total} layers")
    if lines:
        metrics.announce("CUDA", ", ".join(lines))
    elif layers:
        reasons = dict.fromkeys(verdicts["write"].reason for verdicts in layers)
        log.info_once(f"inactive: even the cache write is off, because {' and '.join(reasons)}")
    elif settings.load().layout == "flash":  # Some models name a backend, and never ask vLLM.
        log.info_once("inactive: no attention layer is on a backend that the plugin adapts")
