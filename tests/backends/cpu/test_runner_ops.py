"""The corners that the engine tests do not reach."""

import torch
from torch import tensor

from vllm_kvslice.backends.cpu import runner_ops


def test_slots_follow_the_block_table_and_the_rest_are_padding():
    slots = torch.zeros(5, dtype=torch.int64)
    table = tensor([[7, 2], [2**28, 5]], dtype=torch.int32)
    batch = tensor([1, 0]), tensor([0, 2, 3]), tensor([15, 16, 17])
    runner_ops.compute_slot_mapping_cpu(table, slots, *batch, 16, True, -1)
    assert slots.tolist() == [2**32 + 15, 80, 33, -1, -1]
    runner_ops.compute_slot_mapping_cpu(table, slots, *batch, 16, False, -1)
    assert slots.tolist() == [-1] * 5


def test_a_prompt_of_the_full_length_has_no_token_after_its_last():
    tokens = tensor([[4, 5, 6]])
    ids = runner_ops.get_prompt_logprobs_token_ids_cpu(
        2, tensor([0, 2]), tensor([0]), tensor([1]), tokens
    )
    assert ids.tolist() == [6, 0]


def test_a_request_that_has_left_changes_no_state():
    computed, last, total = tensor([1, 1]), tensor([[0], [0]]), tensor([1, 1])
    tokens = torch.zeros(2, 3, dtype=torch.int32)
    step = tensor([[8], [9]]), tensor([1, 1]), tensor([0, 0]), tensor([0, 1, 2])
    runner_ops.post_update_cpu(tensor([-1, 0]), computed, last, None, *step, tokens, total)
    assert tokens.tolist() == [[0, 9, 0], [0, 0, 0]]
    assert computed.tolist() == total.tolist() == [2, 1]
    assert last.tolist() == [[9], [0]]


def test_a_finished_grammar_may_stop_before_min_tokens():
    logits = tensor([[1.0, -torch.inf], [1.0, 2.0]])
    none, unused = tensor([0, 0]), torch.zeros(2, 1, dtype=torch.int32)
    stopping = tensor([9, 9]), tensor([1, 1]), tensor([1, 1]), tensor([[0], [0]]), True
    runner_ops.apply_logit_bias_cpu(
        logits, tensor([0, 1]), tensor([3, 3]), none, unused, none, unused, unused, *stopping
    )
    assert logits.tolist() == [[1.0, -torch.inf], [-torch.inf, 2.0]]


def test_noise_is_new_at_each_position_also_for_a_negative_seed():
    rows = torch.zeros(50, dtype=torch.int64)
    state = tensor([1.0]), tensor([-5]), torch.arange(50)
    sampled = runner_ops.gumbel_sample_cpu(torch.zeros(50, 1000), rows, *state, False, False, False)
    assert len(sampled.unique()) > 40
