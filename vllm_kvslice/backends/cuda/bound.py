"""A layer as our paths call it. Binding it once spares each step the look-ups."""

from functools import partial
from typing import Any

from vllm_kvslice.backends.cuda import private, views
from vllm_kvslice.backends.cuda.support.features import FP8_CACHE
from vllm_kvslice.backends.cuda.support.verdicts import Support


class BoundLayer:
    def __init__(self, support: Support, layer: Any, impl: Any) -> None:
        self.support = support
        self.scale, self.sinks, self.softcap = impl.scale, impl.sinks, impl.logits_soft_cap or 0.0
        self.kv_cache_dtype = impl.kv_cache_dtype
        self.is_fp8 = FP8_CACHE in support.kind.features
        self.halves = partial(views.halves, is_compact=support.kind.compact is not None)
        self.q_scale, self.k_scale, self.v_scale = private.scales(layer)
