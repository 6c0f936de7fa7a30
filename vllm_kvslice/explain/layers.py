"""This module describes each kind of attention layer in a built model, with each path's verdict."""

import json
from collections import Counter
from dataclasses import replace
from typing import Any

from vllm_kvslice import backends, formats
from vllm_kvslice.backends.cuda import ADAPTERS
from vllm_kvslice.backends.cuda.adapters import support_of
from vllm_kvslice.backends.cuda.connectors import allowed
from vllm_kvslice.backends.cuda.support.verdicts import TITLES, Support, Verdict
from vllm_kvslice.explain import survey
from vllm_kvslice.settings import Settings, for_compact_cache


def describe(config: Any, settings: Settings) -> list[dict[str, Any]]:
    layers = survey.attention_layers(config)
    mixed_graphs = _mixed_graphs(config, layers)
    kinds = Counter(json.dumps(_entry(layer, config, settings, mixed_graphs)) for layer in layers)
    return [{"count": count, **json.loads(kind)} for kind, count in kinds.items()]


def _mixed_graphs(config: Any, layers: list[Any]) -> str | None:
    """Return the setting that puts prefills into full CUDA graphs, if every layer allows that."""
    from vllm_kvslice.backends.cuda import facts, private  # They must not load before the mock.

    impls = (impl for layer in layers for impl in private.impls(layer))
    can_capture = all(getattr(impl, "captures_prefills", bool)() for impl in impls)
    has_only_these = len(layers) == len(survey.layers_with_a_backend(config))
    return facts.mixed_graphs(config.compilation_config) if can_capture and has_only_these else None


def _entry(layer: Any, config: Any, settings: Settings, mixed_graphs: str | None) -> dict[str, Any]:
    from vllm_kvslice.backends.cuda import models, private

    backend, impl = layer.get_attn_backend().get_name(), getattr(layer, "impl", None)
    entry = {  # In some models the layer counts the heads of all ranks, so the impl comes first.
        "query_heads": getattr(impl, "num_heads", getattr(layer, "num_heads", None)),
        "kv_heads": getattr(impl, "num_kv_heads", getattr(layer, "num_kv_heads", None)),
        "head_size": getattr(layer, "head_size", None),
        "window": getattr(layer, "sliding_window", None),
        "cache_dtype": getattr(layer, "kv_cache_dtype", "auto"),
        "backend": backend,
        "draft": survey.is_draft(layer),
    }
    version = getattr(private.impls(layer)[-1], "vllm_flash_attn_version", None)
    if (support := support_of(layer)) is None:
        entry |= {"flash_attention": version} if version and backend == "FLASH_ATTN" else {}
        cause = models.obstacle(config) if backend in ADAPTERS else None
        cause = cause or f"the plugin has no adapter for the {backend} backend"
        return entry | {"paths": all_off(cause)}
    if not support.kind.format.vllm_can_read:
        entry["compact"], settings = support.kind.format.name, support.settings
    elif settings.layout == "paged":
        entry["backend"] = "FLASH_ATTN"  # Our paged backend replaces this choice of vLLM's.
    elif version:
        entry["flash_attention"] = version

    all_on = replace(settings, fuse=True, decode=True, share=True, prefill=True)
    now, best = (
        replace(support, settings=s, mixed_graphs=mixed_graphs) for s in (settings, all_on)
    )
    paths = {name: verdict(now.verdicts[name], best.verdicts[name]) for name in TITLES}
    return entry | {"takes_compact": _takes_compact(support, config), "paths": paths}


def _takes_compact(support: Support, config: Any) -> bool:
    """Return True if these layers could use a compact cache. All formats have the same needs."""
    kind = replace(support.kind, format=formats.INT8)
    is_possible = backends.vllm_release() >= backends.COMPACT_VLLM and not allowed.obstacle(config)
    return is_possible and not Support(for_compact_cache(), support.engine, kind).unserved()


def all_off(reason: str) -> dict[str, Any]:
    off = Verdict(False, reason)
    return dict.fromkeys(TITLES, verdict(off, off))


def verdict(now: Verdict, switched_on: Verdict) -> dict[str, Any]:
    """Return a path's entry. `available` says whether it would be active with every option on."""
    # If the path stays off with every option on, give that reason instead of naming a variable.
    reason = switched_on.reason if switched_on.active is False else now.reason
    if caveat := now.caveat or switched_on.caveat:
        reason += f"; {caveat}"
    return {"active": now.active, "reason": reason, "available": switched_on.active}
