"""On a compact cache, the CPU backend dequantises a request's blocks and then attends as usual."""

from typing import Any

import torch

from vllm_kvslice.backends.compact import CompactBytes
from vllm_kvslice.backends.cpu import attention
from vllm_kvslice.backends.cpu.limits import refuse
from vllm_kvslice.backends.key_check import CompactImpl
from vllm_kvslice.formats import COMPACT
from vllm_kvslice.ops import compact


class Impl(CompactImpl, attention.Impl):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.cache_format = COMPACT[self.kv_cache_dtype]
        size, allowed = self.head_size, self.cache_format.head_sizes
        refuse({f"{self.kv_cache_dtype} with heads of size {size}": size not in allowed})

    def do_kv_cache_update(
        self,
        layer: torch.nn.Module,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        compact.write(self.cache_format, key, value, kv_cache.transpose(1, 2), slot_mapping)

    def read(self, blocks: torch.Tensor) -> torch.Tensor:
        count, _, block_size, _ = blocks.shape
        halves = compact.read(
            self.cache_format,
            blocks.transpose(1, 2),
            torch.arange(count * block_size),
            self.head_size,
        )
        return torch.cat(halves, dim=-1).unflatten(0, (count, block_size)).transpose(1, 2)


class _Backend(CompactBytes, attention.KVSliceCpuBackend):
    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl


BACKENDS = _Backend.for_each_format(globals())
