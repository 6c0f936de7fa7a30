"""The CPU backend on a compact cache: it decodes a request's blocks, and attends as ever."""

from dataclasses import replace
from typing import Any, ClassVar

import torch

from vllm_kvslice.backends.cpu import attention
from vllm_kvslice.backends.cpu.limits import refuse
from vllm_kvslice.limits import BLOCK_MULTIPLE, HEAD_SIZES
from vllm_kvslice.ops import compact


class Impl(attention.Impl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        size = self.head_size
        refuse({f"{self.kv_cache_dtype} with heads of size {size}": size not in HEAD_SIZES})

    def do_kv_cache_update(
        self,
        layer: torch.nn.Module,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        compact.write(key, value, kv_cache, slot_mapping, self.kv_cache_dtype)

    def read(self, blocks: torch.Tensor) -> torch.Tensor:
        return torch.cat(compact.read(blocks, self.kv_cache_dtype, self.head_size), dim=-1)


class _Backend(attention.KVSliceCpuBackend):
    """vLLM does not tell `customize_spec` the format, so each has a class of its own."""

    name: ClassVar[str]

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        # vLLM also asks about the layers that it leaves uncompressed.
        if spec.dtype != torch.uint8:
            return spec
        refuse({f"{cls.name} with values of another size": spec.head_size_v != spec.head_size})
        return replace(spec, state_content_bytes=compact.token_bytes(cls.name, spec.head_size))

    @staticmethod
    def get_supported_kernel_block_sizes(*_: Any, **__: Any) -> list[Any]:
        from vllm.v1.attention.backend import MultipleOf

        return [MultipleOf(BLOCK_MULTIPLE)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        from vllm.v1.attention.backends.utils import KVCacheLayout

        return (KVCacheLayout.LBHNC,)  # A tile holds adjacent tokens of one head.


class Int8Backend(_Backend):
    name = "kvslice_int8"


class K8V4Backend(_Backend):
    name = "kvslice_k8v4"


BACKENDS = {each.name: each for each in (Int8Backend, K8V4Backend)}
