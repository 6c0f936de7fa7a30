"""The plan of one step's attention says which query tokens attend to which keys together."""

from dataclasses import dataclass

from torch import Tensor

from vllm_kvslice.formats import INT4, CacheFormat
from vllm_kvslice.ops import attention_reference
from vllm_kvslice.ops._library import define, extension_status
from vllm_kvslice.ops.attention_reference import WorkItem, own_item

# These describe the planner's buffer, in int32s. They follow csrc/attention/args.h and plan.cu.
_HEADER_INTS, _ITEM_INTS, _MEMBER_INTS = 8, 12, 2
_FIRST_ITEMS, _INTS_PER_TOKEN, _INTS_PER_MEMBER = 1536, 5, 29
_SHARED_MEMBERS_PER_TOKEN, _SHARED_PARTIAL_FLOATS = 4, 2**25

STEP_SCHEMA = (
    "Tensor block_table, SymInt tokens, SymInt max_query_len, int query_heads, int kv_heads, "
    "int head_size, int block_size, int cache_format, int? window, bool share"
)
_workspace_floats = define(f"attention_workspace_floats({STEP_SCHEMA}) -> int", lambda *_: 0)


def buffer_ints(tokens: int, query_heads: int, head_size: int, share: bool) -> int:
    """Return the size of a plan's buffer. It is the same on every device."""
    members = tokens
    if share:
        partials = _SHARED_PARTIAL_FLOATS // (query_heads * (head_size + 2))
        members = 2 * tokens + min(_SHARED_MEMBERS_PER_TOKEN * tokens, partials)
    fixed = _HEADER_INTS + _ITEM_INTS * _FIRST_ITEMS
    return fixed + _INTS_PER_TOKEN * tokens + _INTS_PER_MEMBER * members


@dataclass(eq=False)
class AttentionPlan:
    """`plan_attention` returns this plan, which serves every layer that has these sizes."""

    work: Tensor  # The planner fills this int32 buffer.
    block_table: Tensor
    tokens: int
    max_query_len: int
    query_heads: int
    kv_heads: int
    head_size: int
    block_size: int
    cache_format: CacheFormat
    window: int | None
    share: bool
    # The planned shape of the query, and of a cache's block, are kept for each layer's check.
    query_shape: tuple[int, int, int]
    block_shape: tuple[int, int, int]
    recent_table: Tensor | None = None
    recent_block_size: int = 0
    # A caller may provide float32 scratch for the partial results. Otherwise each call allocates.
    workspace: Tensor | None = None

    @property
    def workspace_floats(self) -> int:
        """Return how many floats `workspace` must hold on this device."""
        return _workspace_floats(*self.step_arguments())

    def step_arguments(self) -> tuple[object, ...]:
        """Return the arguments that `STEP_SCHEMA` declares."""
        return (
            self.block_table, self.tokens, self.max_query_len, self.query_heads, self.kv_heads,
            self.head_size, self.block_size, self.cache_format.number, self.window, self.share,
        )  # fmt: skip

    def tokens_with_8_bit_query(self) -> list[int]:
        """Return the tokens that a wide item on `kvslice_int4` serves. This waits for the GPU."""
        items = self.work_items() if self.cache_format is INT4 else []
        return sorted({token for item in items if item.is_wide for token in item.visible})

    def work_items(self) -> list[WorkItem]:
        """Return the plan as plain data. On CUDA this waits for the GPU."""
        if not (self.work.is_cuda and extension_status().loaded):
            options = self.block_size, self.window, self.share
            return attention_reference.work_items(self.work, self.block_table, *options)
        ints = self.work.tolist()
        _, _, partitions, runners, members_offset, *_ = ints[:_HEADER_INTS]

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
        for runner in range(runners):
            *_, count, _, _, _, _, following, stop, _ = fields(runner)
            indices = [runner, *range(following, stop)] if count else []
            items += (parse(i)._replace(is_wide=runner >= partitions) for i in indices)
        return items
