"""This module defines the metadata of a step that uses our paths, and cuts out vLLM's requests."""

from copy import copy
from typing import Any, NamedTuple

import torch

from vllm_kvslice import settings
from vllm_kvslice.backends.cuda import private
from vllm_kvslice.backends.cuda.step import Step
from vllm_kvslice.backends.cuda.support.features import LayerKind

WAY_OUT = f"Use a cache type of vLLM's, and set {settings.DECODE}=0 and {settings.PREFILL}=0."


class StockCall(NamedTuple):
    """This call leaves adjacent requests to the backend, with metadata of the backend's own."""

    tokens: slice
    metadata: Any


class DividedStep:
    """This replaces the backend's metadata in a step that uses one of our paths.

    A field that describes the whole batch is read from vLLM's `CommonAttentionMetadata`.
    """

    def __init__(self, common: Any, calls: dict[LayerKind, list[Any]], for_warm_up: Any) -> None:
        self.common = common
        self.calls = calls  # Each kind of layer makes these calls, in the batch's order.
        self.for_warm_up = for_warm_up  # In a warm-up, the backend also runs on the whole step.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "common":
            raise AttributeError(name)
        try:
            return getattr(self.common, "block_table_tensor" if name == "block_table" else name)
        except AttributeError:
            raise AttributeError(
                f"kvslice: the model reads `{name}` from its backend's metadata, which our "
                f"attention lacks. {WAY_OUT}"
            ) from None


def _with_tokens_of(step: Step, requests: range) -> Any:
    """Copy vLLM's batch with only these requests' tokens, and clear its batch-wide fields."""
    common = copy(step.common)
    # The image ranges can be cleared, because a layer that must mask an image gets the whole step.
    for name in (*private.CACHED_FIELDS, "mm_req_doc_ranges", "positions"):
        setattr(common, name, None)
    tokens = step.tokens_of(requests)
    common.num_actual_tokens = tokens.stop - tokens.start
    common.slot_mapping = common.slot_mapping[tokens]
    return common


def sub_batch(step: Step, requests: range) -> Any:
    """Return vLLM's description of a batch that holds only these requests."""
    common, first = _with_tokens_of(step, requests), step.query_starts[requests.start]
    own, bounds = slice(requests.start, requests.stop), slice(requests.start, requests.stop + 1)
    for name in private.PER_REQUEST_FIELDS:
        if (values := getattr(common, name, None)) is not None:
            setattr(common, name, values[own])
    common.query_start_loc = common.query_start_loc[bounds] - first
    common.query_start_loc_cpu = common.query_start_loc_cpu[bounds] - first
    common.num_reqs, common.max_query_len = len(requests), max(step.query_lens[own])
    if step.seq_lens:
        common.max_seq_len = max(step.seq_lens[own])
    return common


def masked_batch(step: Step, requests: range) -> Any:
    """Return the whole batch, in which all other requests are empty, like a CUDA graph's padding.

    It has the whole step's sizes and alignments. So a backend that compiles a kernel for those
    picks the same kernel as it would without the plugin.
    """
    common, first = _with_tokens_of(step, requests), step.query_starts[requests.start]
    for name in ("query_start_loc", "query_start_loc_cpu"):
        setattr(common, name, (getattr(common, name) - first).clamp_(0, common.num_actual_tokens))
    own = slice(requests.start, requests.stop)
    common.seq_lens = torch.zeros_like(common.seq_lens)
    common.seq_lens[own] = step.common.seq_lens[own]
    return common
