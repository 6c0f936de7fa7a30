"""A stand-in that took anything would prove nothing."""

import math

import pytest
import torch

from tests.habana_standin import ops

TILE = torch.zeros(1, 2, 8, 16, dtype=torch.bfloat16)
MASK = torch.zeros(1, 1, 8, 8, dtype=torch.bfloat16)
ARGUMENTS = {
    "query": TILE, "key": TILE, "value": TILE, "mask": None, "dropout": 0.0, "scale": 1.0,
    "causal": False, "statistics": True, "mode": "fast", "valid": None, "side": "right",
}  # fmt: skip


def call(**change):
    return torch.ops.hpu.sdpa_recomp_fwd(*(ARGUMENTS | change).values())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": TILE.repeat(1, 2, 1, 1)}, "only broadcasts"),
        ({"key": TILE.mT.contiguous().mT}, "contiguous"),
        ({"value": TILE[..., :8].contiguous()}, "one head size"),
        ({"query": TILE.float()}, "bfloat16"),
        ({"mask": MASK.bool()}, "additive"),
        ({"mask": MASK[0]}, "as many axes"),
        ({"mask": MASK, "causal": True}, "causal takes no mask"),
        ({"valid": torch.tensor([8])}, "excludes statistics"),
        ({"mode": "Fast"}, "default softmax"),
    ],
)
def test_it_rejects_what_the_contract_forbids(change, message):
    with pytest.raises(RuntimeError, match=message):
        call(**change)


def test_statistics_have_the_real_shape_dtype_and_scaling():
    _, maximum, reciprocal, _ = call()
    assert (maximum.shape, maximum.dtype) == ((1, 2, 8, 1), torch.bfloat16)
    assert torch.all(reciprocal * 128 == 1 / 8)
    assert torch.all(call(mode="fp32")[2] == 1 / 8)
    assert call(statistics=False)[1].numel() == 1


def test_causal_statistics_disagree_with_a_triangular_masks():
    masked = call(mask=torch.full_like(MASK, -math.inf).triu(1))
    assert not torch.equal(call(causal=True)[1], masked[1])
    with ops.using(causal_statistics_merge=True):
        assert torch.equal(call(causal=True)[1], masked[1])


def test_a_fully_masked_row_can_give_each_answer():
    answers = set()
    for answer in ops.EMPTY_ROWS:
        with ops.using(empty_row=answer):
            answers.add(str([float(x.flatten()[0]) for x in call(mask=MASK - 1e38)[:3]]))
    assert len(answers) == 5
