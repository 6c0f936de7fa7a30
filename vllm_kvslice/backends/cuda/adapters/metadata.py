"""What a builder hands its layers when our paths take part, and the backend's part of it."""

from copy import copy
from typing import Any, NamedTuple

import torch

from vllm_kvslice import settings
from vllm_kvslice.backends.cuda import private
from vllm_kvslice.backends.cuda.step import Step
from vllm_kvslice.backends.cuda.support.verdicts import Support


class Rest(NamedTuple):
    """Adjacent requests that are left to the backend, with its own metadata for them."""

    tokens: slice
    metadata: Any


class DividedStep:
    """It stands in for the backend's metadata, and has the fields that describe the batch."""

    def __init__(self, common: Any, calls: dict[Support, list[Any]], rehearsal: Any) -> None:
        self.common = common
        self.calls = calls  # for each kind of layer, in the batch's order
        self.rehearsal = rehearsal  # in a warm-up, the backend's metadata for the whole step

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "common":
            raise AttributeError(name)
        try:
            return getattr(self.common, "block_table_tensor" if name == "block_table" else name)
        except AttributeError:
            raise AttributeError(
                f"kvslice: the model reads `{name}` from its backend's metadata, which our "
                f"attention lacks. Use a cache type of vLLM's, and set {settings.DECODE}=0 and "
                f"{settings.PREFILL}=0."
            ) from None


def _without_what_spans_the_batch(step: Step, rows: range) -> Any:
    """The layers that get a part have no image to mask in this step."""
    common = copy(step.common)
    for name in (*private.DERIVED, "mm_req_doc_ranges", "positions"):
        setattr(common, name, None)
    tokens = step.tokens_of(rows)
    common.num_actual_tokens = tokens.stop - tokens.start
    common.slot_mapping = common.slot_mapping[tokens]
    return common


def narrowed(step: Step, rows: range) -> Any:
    """vLLM's description of a batch that holds only these rows."""
    common, first = _without_what_spans_the_batch(step, rows), step.query_starts[rows.start]
    requests, bounds = slice(rows.start, rows.stop), slice(rows.start, rows.stop + 1)
    for name in private.BY_REQUEST:
        if (values := getattr(common, name, None)) is not None:
            setattr(common, name, values[requests])
    common.query_start_loc = common.query_start_loc[bounds] - first
    common.query_start_loc_cpu = common.query_start_loc_cpu[bounds] - first
    common.num_reqs, common.max_query_len = len(rows), max(step.query_lens[requests])
    if step.seq_lens:
        common.max_seq_len = max(step.seq_lens[requests])
    return common


def emptied(step: Step, rows: range) -> Any:
    """The whole batch, with no tokens and no keys in any other row, as in a graph's padding.

    Its sizes and alignments are the whole step's, so a backend that compiles a kernel for those
    picks the very one that it would without us.
    """
    common, first = _without_what_spans_the_batch(step, rows), step.query_starts[rows.start]
    for name in ("query_start_loc", "query_start_loc_cpu"):
        setattr(common, name, (getattr(common, name) - first).clamp_(0, common.num_actual_tokens))
    common.seq_lens = torch.zeros_like(common.seq_lens)
    common.seq_lens[rows.start : rows.stop] = step.common.seq_lens[rows.start : rows.stop]
    return common
