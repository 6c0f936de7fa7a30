"""Tells vLLM of the compact cache formats, on each device that can serve them."""

from dataclasses import replace
from typing import Any, ClassVar

from vllm_kvslice.limits import BLOCK_MULTIPLE, COMPACT_BITS, compact_bytes


def refusal(name: str, cause: str) -> ValueError:
    return ValueError(f"kvslice: --kv-cache-dtype {name} cannot be served because {cause}")


def register() -> None:
    """Only a backend that reads them calls this, so vLLM refuses the names anywhere else."""
    import torch
    from vllm.config import cache

    class Handler:
        def torch_dtype(self) -> torch.dtype:
            return torch.uint8

        def quant_mode(self) -> Any:
            from vllm.v1.kv_cache_interface import KVQuantMode

            return KVQuantMode.CUSTOM

    for name in COMPACT_BITS if hasattr(cache, "register_kv_cache_dtype") else ():
        cache.register_kv_cache_dtype(name)(type(name, (Handler,), {"name": name}))


def explain_absence(cause: str) -> None:
    """Have vLLM's refusal of the names give the cause. Older releases have no such hook."""
    from vllm.config import cache

    if (is_known := getattr(cache, "is_known_kv_cache_dtype", None)) is None:
        return

    def is_known_or_explained(name: str) -> bool:
        if name in COMPACT_BITS and not is_known(name):
            raise refusal(name, cause)
        return is_known(name)

    cache.is_known_kv_cache_dtype = is_known_or_explained


class CompactBytes:
    """It comes first among a backend's bases.

    vLLM does not tell `customize_spec` the format, so each format has a class of its own.
    """

    name: ClassVar[str]

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if spec.dtype.itemsize > 1:  # vLLM also asks about the layers that it leaves uncompressed.
            return spec
        if spec.head_size_v != spec.head_size:
            raise refusal(cls.name, "it does not support values of another size than the keys")
        return replace(spec, state_content_bytes=compact_bytes(cls.name, spec.head_size))

    @staticmethod
    def get_supported_kernel_block_sizes(*_: Any, **__: Any) -> list[Any]:
        from vllm.v1.attention.backend import MultipleOf

        return [MultipleOf(BLOCK_MULTIPLE)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        """A tile holds adjacent tokens of one head."""
        from vllm.v1.attention.backends.utils import KVCacheLayout

        return tuple(layout for layout in KVCacheLayout if layout.is_block_contiguous)
