"""On a compact cache, the CPU backend dequantises a request's blocks and then attends as usual."""

from collections.abc import Iterator
from typing import Any

import torch

from vllm_kvslice import ops
from vllm_kvslice.backends.compact import CompactBytes, CompactImpl
from vllm_kvslice.backends.cpu import attention
from vllm_kvslice.backends.cpu.gatherer import Gatherer
from vllm_kvslice.backends.cpu.limits import refuse
from vllm_kvslice.formats import COMPACT
from vllm_kvslice.ops import compact
from vllm_kvslice.ops.recent import RecentCache, boundary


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

    def read(self, block: torch.Tensor) -> torch.Tensor:
        as_cache, slots = block.transpose(0, 1)[None], torch.arange(block.shape[1])
        halves = compact.read(self.cache_format, as_cache, slots, self.head_size)
        return torch.cat([half.transpose(0, 1) for half in halves], dim=-1)


class TiledImpl(Impl):
    """This impl writes the cache for recent tokens, and encodes each tile once it is complete."""

    def do_kv_cache_update(
        self,
        layer: torch.nn.Module,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        recent = self.recent
        key, value = key.to(recent.dtype), value.to(recent.dtype)
        attention.Impl.do_kv_cache_update(self, layer, key, value, recent.kv_cache, recent.slots())

    def keys_and_values(
        self,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        step: attention.Metadata,
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        tiles, batch = kv_cache.transpose(1, 2), step.batch
        held = RecentCache(*self._split(self.recent.kv_cache.transpose(1, 2)), self.recent.table())
        # This precedes all attention, because a prefix hit may read another request's new tiles.
        ops.encode_tiles(
            *(tiles, held.keys, held.values, batch.block_table_tensor, held.table),
            *(batch.seq_lens, batch.query_start_loc),
            tokens=len(key),
            key=key.to(held.keys.dtype),
            value=value.to(held.keys.dtype),
        )
        gatherer = Gatherer(kv_cache, self.read, batch.max_seq_len)
        for request in step.requests:
            row, context = request.row, request.context_len
            coded = boundary(context, held.table[row].tolist(), held.keys.shape[1])
            recent = held.read(row, range(coded, context))
            own = key[request.tokens], value[request.tokens]
            later = (torch.cat(halves, -1).transpose(0, 1) for halves in (recent, own))
            yield self._split(gatherer.gather(request.blocks, 0, coded, *later))


class _Backend(CompactBytes, attention.KVSliceCpuBackend):
    @classmethod
    def get_impl_cls(cls) -> type[Impl]:
        return TiledImpl if COMPACT[cls.name].recent_tokens else Impl


BACKENDS = _Backend.for_each_format(globals())
