"""This module adapts vLLM's composite backends, which use Triton only for steps with an image."""

from typing import Any

from vllm.v1.attention.backends.composite import (
    MMPrefixAttentionRouting,
    create_composite_attention_backend,
)

from vllm_kvslice.backends.cuda.adapters.triton import KVSliceTritonBackend


def adapt(stock: Any, causal: type) -> type:
    """Rebuild the composite `stock` from our adapters, since it fixed its children on import."""
    made = create_composite_attention_backend(
        KVSliceTritonBackend,
        causal,
        name=f"KVSlice{stock.__name__}",
        backend_name=stock.get_name(),
        module=__name__,
        routing_policy=MMPrefixAttentionRouting,
    )

    class KVSliceCompositeBuilder(made.get_builder_cls()):  # type: ignore[misc]
        """This class is in our package, so `is_adapter` can tell it from a derived builder."""

    class KVSliceCompositeBackend(stock):
        get_impl_cls = staticmethod(made.get_impl_cls)
        get_builder_cls = staticmethod(lambda: KVSliceCompositeBuilder)

    return KVSliceCompositeBackend
