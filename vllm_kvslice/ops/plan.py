"""The plan of one step's attention: which query tokens attend to which keys together."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# The layout of the planner's buffer, in int32s: see csrc/attention/args.h.
_HEADER_INTS, _ITEM_INTS, _MEMBER_INTS = 4, 12, 2


class WorkItem(NamedTuple):
    """Some query tokens, and keys that are read once for all of them."""

    request: int  # the row of the block table that holds the keys
    keys: range
    visible: dict[int, range]  # for each query token, the part of the keys that it sees


def own_item(request: int, keys: range, tokens: range, limit: int, window: int | None) -> WorkItem:
    """An item of one request's tokens. The first of them sees no key from `limit` on."""
    visible = {
        token: range(max(keys.start, stop - (window or stop)), min(keys.stop, stop))
        for stop, token in enumerate(tokens, limit)
    }
    return WorkItem(request, keys, visible)


@dataclass(eq=False)
class AttentionPlan:
    """What `plan_attention` returns. It serves every layer that has these sizes."""

    block_table: Tensor
    work: Tensor | tuple[WorkItem, ...]  # the planner's buffer, or the reference's items
    tokens: int
    max_query_len: int
    query_heads: int
    kv_heads: int
    head_size: int
    block_size: int
    cache_dtype: torch.dtype | str
    window: int | None
    share: bool
    workspace_floats: int  # what a call needs for its partial results
    # float32 scratch for them. Without it, each call allocates its own.
    workspace: Tensor | None = None

    def work_items(self) -> list[WorkItem]:
        """The plan as plain data, for tests and for study. On CUDA this waits for the GPU."""
        if not isinstance(self.work, Tensor):
            return list(self.work)
        ints = self.work.tolist()
        _, _, partitions, members_offset = ints[:_HEADER_INTS]

        def fields(index: int) -> list[int]:
            first = _HEADER_INTS + index * _ITEM_INTS
            return ints[first : first + _ITEM_INTS]

        def parse(index: int) -> WorkItem:
            request, begin, end, first_member, count, first_token, limit, *_ = fields(index)
            keys = range(begin, end)
            if first_token >= 0:
                tokens = range(first_token, first_token + count)
                return own_item(request, keys, tokens, limit, self.window)
            first = members_offset + first_member * _MEMBER_INTS
            members = ints[first : first + count * _MEMBER_INTS : _MEMBER_INTS]
            return WorkItem(request, keys, dict.fromkeys(members, keys))

        items: list[WorkItem] = []
        for partition in range(partitions):
            *_, count, _, _, _, _, following, stop, _ = fields(partition)
            if count:
                items += map(parse, [partition, *range(following, stop)])
        return items
