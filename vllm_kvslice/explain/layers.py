"""Each kind of attention layer in a model that vLLM has built, with the verdict on each path."""

import json
from collections import Counter
from dataclasses import replace
from typing import Any

from vllm_kvslice.backends.cuda import paths
from vllm_kvslice.backends.cuda.route import Engine, Layer, Verdict
from vllm_kvslice.explain import survey
from vllm_kvslice.settings import Settings


def describe(config: Any, chosen: Settings) -> list[dict[str, Any]]:
    kinds = Counter(json.dumps(_entry(layer, chosen)) for layer in survey.attention_layers(config))
    return [{"count": count, **json.loads(kind)} for kind, count in kinds.items()]


def _entry(layer: Any, chosen: Settings) -> dict[str, Any]:
    from vllm_kvslice.backends.cuda import flash, paged  # Only once vLLM's platform is settled.

    backend, impl = layer.get_attn_backend().get_name(), getattr(layer, "impl", None)
    entry = {  # Some models' own layers give the heads of all ranks, and their impl one rank's.
        "query_heads": getattr(impl, "num_heads", getattr(layer, "num_heads", None)),
        "kv_heads": getattr(impl, "num_kv_heads", getattr(layer, "num_kv_heads", None)),
        "head_size": getattr(layer, "head_size", None),
        "window": getattr(layer, "sliding_window", None),
        "backend": backend,
        "draft": survey.is_draft(layer),
    }
    if route := flash.route_of(layer):
        engine, facts = route.engine, route.layer
        entry["flash_attention"] = layer.impl.vllm_flash_attn_version
    elif isinstance(impl, paged.KVSlicePagedImpl):
        engine, facts = Engine(1, 1), Layer(layer.num_heads, layer.num_kv_heads, layer.head_size)
        entry["backend"] = "FLASH_ATTN"  # vLLM's choice, for which the paged layout stands in
    else:
        refused = Verdict(False, f"the backend is {backend}, and the plugin needs FLASH_ATTN")
        return entry | {"paths": {path.name: verdict(refused, refused) for path in paths.TABLE}}

    all_on = replace(chosen, fuse=True, decode=True, share=True, slice_enabled=True)
    now, best = (paths.route(each, engine, facts).verdicts for each in (chosen, all_on))
    return entry | {"paths": {name: verdict(now[name], best[name]) for name in now}}


def verdict(now: Verdict, switched_on: Verdict) -> dict[str, Any]:
    """`available` is what `active` would be with every option on."""
    # A variable is not worth naming where setting it would change nothing.
    reason = switched_on.reason if switched_on.active is False else now.reason
    return {"active": now.active, "reason": reason, "available": switched_on.active}
