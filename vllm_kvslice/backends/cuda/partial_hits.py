"""This module lets a hybrid model's prefix-cache hits end at any Mamba block's boundary.

On a compact cache, an attention block can be several Mamba blocks long, so such a hit may end
inside one. vLLM already supports that under decode context parallelism, so its own code looks up
and copies a partly shared block.
"""

from dataclasses import replace
from typing import Any

from vllm.v1.core import kv_cache_coordinator, kv_cache_utils
from vllm.v1.core.kv_cache_utils import partial_hash_hits_enabled
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager

from vllm_kvslice.backends.recent.manager import RecentManager


def grant(layers: dict[str, Any]) -> dict[str, Any]:
    """Return these full-attention and Mamba layers with managers that allow partial hits."""

    def is_enabled(groups: Any, *args: Any, **kwargs: Any) -> bool:
        is_ours = any(group.manager_cls is PartialHitManager for group in groups)
        return is_ours or partial_hash_hits_enabled(groups, *args, **kwargs)

    # vLLM's own rule enables partial hits only if a Mamba block is longer than the unit of a hit.
    for module in (kv_cache_utils, kv_cache_coordinator):
        vars(module)["partial_hash_hits_enabled"] = is_enabled
    ours = {FullAttentionManager: PartialHitManager, MambaManager: ResumingMambaManager}
    return layers | {
        name: replace(x, manager_config=replace(x.manager_config, manager_cls=ours[x.manager_cls]))
        for name, x in layers.items()
        if x.manager_cls is not RecentManager  # It takes no part in hits.
    }


class ResumingMambaManager(MambaManager):
    """This manager keeps an output's last whole Mamba block, from which the next turn resumes."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Otherwise the kept state is the one at the end of the last whole attention block.
        self.scheduler_block_size = self.block_size


class PartialHitManager(FullAttentionManager):
    """This manager adds an attention block to the prefix cache at the end of each Mamba block.

    vLLM's own manager adds only full blocks and the end of a prompt, so it misses the common prefix
    of two prompts that diverge inside a block.
    """

    def cache_blocks(self, request: Any, num_tokens: int, *args: Any, **kwargs: Any) -> None:
        pool, size = self.block_pool, self.block_size
        unit, blocks = pool.hash_block_size, self.req_to_blocks[request.request_id]
        end = min(num_tokens // unit, len(request.block_hashes)) * unit
        if not end or (blocks[(end - 1) // size].block_hash_num_tokens or 0) >= end:
            return  # Most decode steps do not reach the end of a Mamba block.
        start = self.num_cached_block.get(request.request_id, 0) * size
        super().cache_blocks(request, num_tokens, *args, **kwargs)
        # Caching a longer prefix in a block drops its shorter ones, so the longest must come first.
        for boundary in range(end, start, -unit):
            if boundary % size:
                block = blocks[boundary // size]
                pool.cache_partial_block(request, block, boundary, self.kv_cache_group_id, size)
