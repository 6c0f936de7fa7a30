"""vLLM's multimodal composites: Triton for steps with an image's tokens, and a causal backend."""

from typing import Any

from vllm.v1.attention.backends.composite import (
    MMPrefixAttentionRouting,
    create_composite_attention_backend,
)

from vllm_kvslice.backends.cuda.adapters.triton import KVSliceTritonBackend


def adapt(stock: Any, causal: type) -> type:
    """The composite `stock`, with our adapters as its children. It holds theirs from its import."""
    made = create_composite_attention_backend(
        KVSliceTritonBackend,
        causal,
        name=f"KVSlice{stock.__name__}",
        backend_name=stock.get_name(),
        module=__name__,
        routing_policy=MMPrefixAttentionRouting,
    )

    class KVSliceCompositeBuilder(made.get_builder_cls()):  # type: ignore[misc]
        """A class of ours, so that it can be told from one that vLLM derives from it."""

    class KVSliceCompositeBackend(stock):
        get_impl_cls = staticmethod(made.get_impl_cls)
        get_builder_cls = staticmethod(lambda: KVSliceCompositeBuilder)

    return KVSliceCompositeBackend
