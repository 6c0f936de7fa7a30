"""What a windowed step reads and hides. `test_engine_exact` has the real engine."""

import random
from types import SimpleNamespace

import pytest
import torch

from vllm_kvslice.backends.hpu import windows
from vllm_kvslice.backends.hpu.windows import Row, Windows

BLOCK = 8


@pytest.mark.parametrize("contiguous", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_a_decode_sees_exactly_each_window(seed, contiguous):
    rng = random.Random(seed)
    sizes = tuple(sorted(rng.sample(range(1, 60), 2)))
    free = rng.sample(range(30), 30)
    rows = [Row(free[10 * i : 10 * i + 10], rng.randrange(10 * BLOCK)) for i in range(3)]
    rows.insert(1, Row((), 5))
    found = windows.block_list(
        rows, sizes[-1], BLOCK, batch=5, bucket=31, pad_block=30, contiguous=contiguous
    )
    assert len(found.blocks) == min(31, 5 * windows.blocks_spanned(sizes[-1], BLOCK))
    if contiguous and len(found.blocks) == 31:
        assert all(block in (place, 30) for place, block in enumerate(found.blocks.tolist()))
    step = SimpleNamespace(
        is_prompt=False,
        block_size=BLOCK,
        window_block_usage=found.usage,
        window_block_groups=found.groups,
    )
    fields = windows.step_fields(Windows(sizes), None, step, 5, 1, torch.bfloat16)
    slots = found.blocks[:, None] * BLOCK + torch.arange(BLOCK)
    for size, mask in fields["window_attn_bias"].items():
        assert mask.isfinite().all()
        for group, (table, position) in enumerate(rows):
            seen = slots[(mask == 0) & fields["window_block_mapping"][:, group, None].bool()]
            wanted = range(max(position + 1 - size, 0), position + 1) if table else ()
            assert sorted(seen.tolist()) == sorted(
                table[p // BLOCK] * BLOCK + p % BLOCK for p in wanted
            )


def prefill(context, blocks, last_blocks=None):
    return SimpleNamespace(
        is_prompt=True,
        attn_bias=None,
        block_size=BLOCK,
        context_lens_tensor=torch.tensor([context]),
        block_list=torch.arange(blocks) if blocks else None,
        window_block_list=last_blocks and torch.arange(last_blocks),
    )


@pytest.mark.parametrize(
    ("step", "context", "frame"),
    [(prefill(0, 0), 0, 0), (prefill(19, 4), 19, 32), (prefill(43, 8, 3), 19, 24)],
)
def test_a_prefills_tokens_see_the_window_and_no_key_more(step, context, frame):
    is_seen = windows.prefill_mask(step, 20, 11, torch.bfloat16)[0, 0] == 0
    columns = [*range(context), *range(frame, frame + 20)]
    for row in range(20):
        assert is_seen[row].nonzero().flatten().tolist() == columns[: context + row + 1][-11:]


def test_a_first_prefill_within_the_window_needs_no_mask():
    assert windows.prefill_mask(prefill(0, 0), 11, 11, torch.bfloat16) is None
    assert windows.prefill_mask(prefill(0, 0), 12, 11, torch.bfloat16) is not None


def test_a_mask_of_the_models_own_is_only_narrowed():
    own = torch.zeros(1, 1, 6, 6)  # an image, whose tokens all see each other
    is_seen = windows.prefill_mask(prefill(0, 0), 6, 3, own.dtype, own)[0, 0] == 0
    assert torch.equal(is_seen, torch.ones(6, 6).triu(-2).bool())


def test_a_decode_that_passed_no_hook_is_refused():
    step = SimpleNamespace(is_prompt=False, window_attn_bias=None)
    with pytest.raises(RuntimeError, match="--max-model-len 300 or less"):
        windows.layer_fields(step, 300, torch.bfloat16, is_encoder=False)
