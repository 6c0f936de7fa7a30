"""This module runs the last start-up checks around vLLM's warm-up, and reports the verdicts."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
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
    WRITE,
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
    context = config.compilation_config.static_forward_context
    layers = [layer for layer in context.values() if support_of(layer)]
    # Leave out the builders of any other engine in this process.
    builders = [
        builder
        for builder in KVSliceBuilder.instances
        if all(context.get(layer.layer_name) is layer for layer in builder.layers.values())
    ]
    mixed_graphs = facts.mixed_graphs(config.compilation_config)
    for builder in builders:
        builder.restrict(lambda support: replace(support, mixed_graphs=mixed_graphs))
    # All ranks wait for each other's times, so the condition must be the same on all of them.
    times = _compare_speeds(config, builders) if settings.load().decode else {}
    for builder in builders:
        builder.restrict(lambda s: times[s.kind].judge(s) if s.kind in times else s)
    KVSliceBuilder.is_warming_up = True
    try:
        yield
    finally:
        KVSliceBuilder.is_warming_up = False
    _announce([_final_verdicts(layer, builders) for layer in layers])


def _compare_speeds(config: Any, builders: Sequence[Any]) -> dict[LayerKind, DecodeTimes]:
    """Time decode attention beside the backend's own, and return the means of all ranks."""
    newest = {
        kind: builder
        for builder in builders
        for kind, layer in builder.layers.items()
        if builder.stock and (support := builder.verdicts_on(layer)) and support.allows(DECODE)
    }
    own = {kind: times for kind, builder in newest.items() if (times := _time(builder, kind))}
    by_kind = defaultdict(list)
    for rank in ranks.gather(config, own):
        for kind, result in rank.items():
            by_kind[kind].append(result)
    means = {kind: DecodeTimes.mean(by_kind[kind]) for kind in newest if kind in by_kind}
    for kind, mean in means.items():
        metrics.publish_decode_times(str(kind), {"kvslice": mean.ours, mean.backend: mean.stock})
        log.info_once(f"{mean}, for layers with {kind}")
    if own:
        torch.cuda.empty_cache()
    return means


def _time(builder: KVSliceBuilder, kind: LayerKind) -> DecodeTimes | None:
    try:
        return builder.time_decodes(kind)
    except Exception as error:  # This runs vLLM's code on a step that vLLM did not make.
        cause = str(error).partition("\n")[0] or type(error).__name__
        log.warning_once(f"decode attention stays on, but could not be timed: {cause}")
        return None


def _final_verdicts(layer: Any, builders: Sequence[KVSliceBuilder]) -> Mapping[str, Verdict]:
    routed = (builder.verdicts_on(layer) for builder in reversed(builders))
    support: Support = next(filter(None, (*routed, support_of(layer))))
    if not support.allows(FUSION):
        return support.verdicts
    is_fused = private.impls(layer)[0].is_fused  # The profiling run has shown this.
    return {**support.verdicts, FUSION: Verdict(True, "") if is_fused else _NOT_MATCHED}


def _announce(layers: Sequence[Mapping[str, Verdict]]) -> None:
    total, active_paths = len(layers), []
    for path, title in TITLES.items():
        by_label = Counter(verdicts[path].label for verdicts in layers)
        metrics.publish_layers(path, by_label)
        for verdict, count in Counter(verdicts[path] for verdicts in layers).items():
            if verdict.caveat:
                log.warning_once(f"{title}: {verdict.caveat}")
            if not verdict.active and verdict.label not in (OFF, NO_WRITE):
                log.warning_once(
                    f"{title} is inactive in {count} of {total} layers because {verdict.reason}"
                )
        if active := by_label[""]:
            active_paths.append(title)
            if path in VARIABLES:
                state = "the write is fused" if path == FUSION else f"{title} is active"
                log.info_once(f"{state} in {active} of {total} layers")
    if active_paths:
        metrics.announce("CUDA", ", ".join(active_paths))
    elif layers:
        reasons = dict.fromkeys(verdicts[WRITE].reason for verdicts in layers)
        log.info_once(f"inactive: even the cache write is off, because {' and '.join(reasons)}")
    elif settings.load().layout == "flash":  # Some models name a backend, and never ask vLLM.
        log.info_once("inactive: no attention layer is on a backend that the plugin adapts")
