"""This module collects what our paths need of a layer once, so that no step has to look it up."""

from functools import partial
from typing import Any

from torch import Tensor

from vllm_kvslice import formats
from vllm_kvslice.backends.cuda import private, views
from vllm_kvslice.backends.cuda.support.verdicts import Support

KeysAndValues = tuple[Tensor, Tensor]


class BoundLayer:
    def __init__(self, support: Support, layer: Any, impl: Any) -> None:
        self.support, self.kv_cache_dtype = support, impl.kv_cache_dtype
        self.views = partial(views.keys_and_values, support.kind.format)
        self.recent: Any = getattr(impl, "recent", None)  # This is a `Companion`, or None.
        self.q_scale, self.k_scale, self.v_scale = private.scales(layer)
        self.is_fp8 = support.kind.format == formats.FP8_E4M3
        # Decode attention and sliced prefill both take these keyword arguments.
        self.options = {
            "scale": impl.scale,
            "sinks": impl.sinks,
            "softcap": impl.logits_soft_cap or 0.0,
            "k_scale": self.k_scale if self.is_fp8 else None,
            "v_scale": self.v_scale if self.is_fp8 else None,
        }

    def recent_views(self) -> KeysAndValues:
        return views.keys_and_values(formats.BY_NAME[self.support.kind.dtype], self.recent.kv_cache)

    def destination(self, kv_cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor, Tensor, str]:
        """Return a write's caches, slots and cache type, given the layer's own cache and slots."""
        if self.recent is None:
            return (*self.views(kv_cache), slots, self.kv_cache_dtype)
        return (*self.recent_views(), self.recent.slots(), "auto")
