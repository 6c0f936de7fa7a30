"""These PyTorch functions replace the C++ operators that vLLM's CPU model runners call.

Only a CPU build of vLLM compiles those operators. `internals.py` installs every public function
here under its own name, so names and argument order must match vLLM's.

The runner keeps one row of state for each live request, and `rows` maps a position in the batch to
that row. `starts` holds each request's first token in the flattened batch, followed by the batch's
length. Speculative decoding is refused, so a step samples at most one token for each request.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor


def _spans(rows: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int]]:
    """Yield each request's state row, and its start and end in the flattened batch."""
    bounds = starts.tolist()
    for index, row in enumerate(rows.tolist()):
        yield row, bounds[index], bounds[index + 1]


def gather_block_table_cpu(
    block_table: Tensor, output: Tensor, rows: Tensor, num_blocks: Tensor, _padded: int
) -> None:
    for index, row in enumerate(rows.tolist()):
        used = int(num_blocks[row])
        output[index, :used] = block_table[row, :used]


def compute_slot_mapping_cpu(
    block_table: Tensor,
    slots: Tensor,
    rows: Tensor,
    starts: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    pad_slot: int,
) -> None:
    slots.fill_(pad_slot)
    if not enabled:
        return
    for row, start, end in _spans(rows, starts):
        position = positions[start:end]
        blocks = block_table[row, position // block_size].long()
        slots[start:end] = blocks * block_size + position % block_size


def compute_slot_mapping_kernel_impl(
    starts: Tensor, positions: Tensor, block_table: Tensor, slots: Tensor, block_size: int
) -> None:
    """Compute the slots for vLLM 0.26, whose block table is already in batch order."""
    rows = torch.arange(len(starts) - 1)
    compute_slot_mapping_cpu(block_table, slots, rows, starts, positions, block_size, True, -1)


def prepare_prefill_inputs_cpu(
    input_ids: Tensor,
    _draft_lookahead: Tensor,
    rows: Tensor,
    starts: Tensor,
    tokens: Tensor,
    prefill_len: Tensor,
    computed: Tensor,
) -> None:
    for row, start, end in _spans(rows, starts):
        done = int(computed[row])
        if done < prefill_len[row]:
            input_ids[start:end] = tokens[row, done : done + end - start]


def prepare_pos_seq_lens_cpu(
    rows: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    seq_lens.zero_()
    for index, (row, start, end) in enumerate(_spans(rows, starts)):
        done = int(computed[row])
        positions[start:end] = torch.arange(done, done + end - start)
        seq_lens[index] = done + end - start


def combine_sampled_and_draft_tokens_cpu(
    input_ids: Tensor,
    rows: Tensor,
    last_sampled: Tensor,
    starts: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    _drafts: Tensor,
    _logit_starts: Tensor,
    num_logits: int,
    _new_tokens: int,
) -> Tensor:
    """Feed each decoding request its last token; return the tokens that need logits."""
    if num_logits != len(rows):
        raise NotImplementedError("The CPU platform samples one token for each request.")
    last = starts[1 : len(rows) + 1].long() - 1
    decoding = seq_lens[: len(rows)] > prefill_len[rows]
    input_ids[last[decoding]] = last_sampled[rows[decoding], 0].to(input_ids.dtype)
    return last


def get_prompt_logprobs_token_ids_cpu(
    num_tokens: int, starts: Tensor, rows: Tensor, computed: Tensor, tokens: Tensor
) -> Tensor:
    """Return the token that follows each token of the batch, or 0 at the maximum length."""
    following = torch.zeros(num_tokens, dtype=torch.int64)
    for row, start, end in _spans(rows, starts):
        first = int(computed[row]) + 1
        known = tokens[row, first : first + end - start]
        following[start : start + len(known)] = known
    return following


def post_update_cpu(
    rows: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    token_counts: Tensor | None,
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    starts: Tensor | None,
    tokens: Tensor,
    total_len: Tensor,
) -> None:
    """Record a step's sampled tokens. A negative row marks a request that has left the batch."""
    for index, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        for token in sampled[index, : int(num_sampled[index])].tolist():
            last_sampled[row] = token
            tokens[row, int(total_len[row])] = token
            total_len[row] += 1
            if token_counts is not None:
                token_counts[row, token] += 1
        scheduled = 0 if starts is None else int(starts[index + 1] - starts[index])
        computed[row] += scheduled - int(num_rejected[index])


def gumbel_sample_cpu(
    logits: Tensor,
    rows: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    _drafting: bool,
    _use_fp64: bool,
) -> Tensor:
    """Sample with noise that depends only on the seed and position, and not on the batch."""
    sampled = logits.argmax(dim=-1)
    for index, row in enumerate(rows.tolist()):
        if temperature[row] == 0:
            continue
        generator = np.random.default_rng([int(seeds[row]) % 2**64, int(positions[index])])
        noise = torch.from_numpy(generator.gumbel(size=logits.shape[-1]))
        scores = logits[index].double() / (float(temperature[row]) if apply_temperature else 1)
        sampled[index] = (scores + noise).argmax()
    return sampled


def apply_logit_bias_cpu(
    logits: Tensor,
    rows: Tensor,
    positions: Tensor,
    num_allowed: Tensor,
    allowed: Tensor,
    num_biased: Tensor,
    biased: Tensor,
    bias: Tensor,
    min_lens: Tensor,
    num_stops: Tensor,
    may_stop_early: Tensor,
    stops: Tensor,
    any_may_stop_early: bool,
) -> None:
    """Apply each request's `allowed_token_ids`, `logit_bias` and `min_tokens`, in that order."""
    for index, row in enumerate(rows.tolist()):
        scores = logits[index]
        if num_allowed[row]:
            forbidden = torch.ones_like(scores, dtype=torch.bool)
            forbidden[allowed[row, : int(num_allowed[row])]] = False
            scores[forbidden] = -torch.inf
        count = int(num_biased[row])
        scores[biased[row, :count]] += bias[row, :count]
        if positions[index] + 1 < min_lens[row]:
            stop = stops[row, : int(num_stops[row])]
            before = scores[stop]
            scores[stop] = -torch.inf
            # A finished grammar allows only a stop token, which overrides min_tokens.
            if any_may_stop_early and may_stop_early[row] and scores.max() == -torch.inf:
                scores[stop] = before


def init_cpu_memory_env(_nodes: list[int]) -> None:
    """Do nothing. vLLM would bind memory to a NUMA node, which we leave to the system."""
