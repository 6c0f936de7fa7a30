"""Allocates the blocks of recent tokens in vLLM's scheduler."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm.utils.math_utils import round_up
from vllm.v1.core.single_type_kv_cache_manager import DFlashSlidingWindowManager


class RecentManager(DFlashSlidingWindowManager):
    """This manager holds the last `sliding_window` tokens of a step, however long the step is.

    It takes no part in prefix caching, so it can neither shorten a hit nor cause a recomputation.
    A hit starts with null blocks, for which attention reads the tiles' codes.
    """

    @dataclass(frozen=True, slots=True, kw_only=True)
    class Params(DFlashSlidingWindowManager.Params):
        tile_tokens: int

    zeroes_new_blocks = False  # Nothing reads a slot before it is written.

    @classmethod
    def prefix_cacheable(cls, config: Any) -> bool:
        return False

    def get_num_skipped_tokens(self, num_computed_tokens: int) -> int:
        """Return how many tokens are read from codes from now on. These are whole tiles."""
        behind_the_window = super().get_num_skipped_tokens(num_computed_tokens)
        return round_up(behind_the_window, self.manager_config.params.tile_tokens)

    def add_local_computed_blocks(
        self,
        request_id: str,
        new_computed_blocks: Sequence[Any],
        num_local_computed_tokens: int,
        num_external_computed_tokens: int,
    ) -> None:
        hit = num_local_computed_tokens + num_external_computed_tokens
        tile = self.manager_config.params.tile_tokens
        if hit % self.block_size or hit % tile:
            # The tokens before the hit's end would seem to be held, though nothing wrote them.
            raise RuntimeError(f"kvslice: a prefix hit of {hit} tokens ends inside a tile or block")
        blocks = self.req_to_blocks[request_id]
        blocks.extend([self._null_block] * (hit // self.block_size))
        self.num_cached_block[request_id] = len(blocks)
