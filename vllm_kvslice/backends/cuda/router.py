"""Sends each request of a step to decode attention, to sliced prefill, or to vLLM's backend.

A step that a CUDA graph may hold goes whole to one path, and only its sizes decide which.
This module imports neither torch nor vLLM, so the estimate can route a trace's steps too.
"""

from collections.abc import Hashable, Iterable, Iterator
from itertools import groupby, takewhile
from typing import NamedTuple

from vllm_kvslice import log, metrics
from vllm_kvslice.backends import compact_refusal
from vllm_kvslice.backends.cuda.step import Batch
from vllm_kvslice.backends.cuda.support import features
from vllm_kvslice.backends.cuda.support.features import Engine, Reason
from vllm_kvslice.backends.cuda.support.verdicts import DECODE, SLICE, TITLES, Support
from vllm_kvslice.limits import LONGEST_WIDE_HEAD, MAX_REQUESTS, MAX_TOKENS
from vllm_kvslice.metrics import STOCK

# In a step with prefills, decode attention is an extra launch. It pays only above this many bytes.
_MIN_MIXED_BYTES = 32 * 2**20
# Prefills up to these totals join the decodes' launch, which saves the host a second launch. For
# larger ones, FlashAttention's faster matrix products matter more.
_MAX_JOINING_TOKENS, _MAX_JOINING_FLOPS = 512, 48e9
# For queries up to this long, dequantising 8-bit keys first costs more than it saves.
_MAX_UNGATHERED_QUERY = 192

_FEW_KEYS = Reason(
    "mixed_step",
    f"their step has a prefill, and its decodes read under {_MIN_MIXED_BYTES >> 20} MiB a layer",
)
_LARGE = Reason(
    "large_batch", f"their step has more than {MAX_REQUESTS} requests, or too many tokens"
)
_IMAGE = Reason(features.MULTIMODAL_MASK.label, "their step holds an image's tokens")
_BEHIND = Reason("behind_prefill", "they come after a prefill in their batch")
_SHORT = Reason("short_prefill", "their prefills are too short to gain from it")
_TOO_LONG = Reason("long_sequence", "their sequences are longer than the default chunk size")
_NO_LENGTHS = Reason("no_lengths", "vLLM has their exact lengths on the GPU only")


class Segment(NamedTuple):
    """A segment is a run of adjacent requests that one path serves for one reason."""

    path: str  # This is DECODE, SLICE or STOCK.
    requests: range
    declined_by: str | None = None  # This path of ours is meant for such requests.
    reason: Reason | None = None  # This is why that path did not take them.


def most_decode_tokens(engine: Engine) -> int:
    """Return the most tokens that one call of decode attention takes. They size its workspace."""
    decodes = min(engine.max_requests * engine.decode_len, engine.max_batched_tokens)
    return min(max(decodes, engine.graph_tokens) + _MAX_JOINING_TOKENS, MAX_TOKENS)


def calls(batch: Batch, segments: Iterable[Segment]) -> Iterator[tuple[str, range]]:
    """Join adjacent segments that have the same path, and drop any run that is only padding."""
    for path, group in groupby(segments, lambda segment: segment.path):
        run = list(group)
        requests = range(run[0].requests.start, run[-1].requests.stop)
        if requests == batch.requests or batch.count_tokens(requests):
            yield path, requests


class Router:
    """A router divides steps for one kind of layer."""

    def __init__(self, support: Support) -> None:
        self.support = support
        self.longest_decode = support.engine.longest_decode
        self.most_tokens = most_decode_tokens(support.engine)
        self.vllm_can_read = support.kind.format.vllm_can_read
        self.longest_joining, self.longest_ungathered = _MAX_JOINING_TOKENS, _MAX_UNGATHERED_QUERY
        if recent_tokens := support.kind.format.recent_tokens:
            # Only a wide item can read a query that is too long for the cache of recent tokens.
            if not support.engine.has_wide_items:
                self.longest_joining = recent_tokens
            self.longest_ungathered = self.longest_joining
        self.has_multimodal_mask = features.MULTIMODAL_MASK in support.kind.features
        self.switched_off = {
            path: Reason(verdict.label, verdict.reason)
            for path, verdict in support.verdicts.items()
            if verdict.active is False
        }

    def route(self, batch: Batch, obstacle: Reason | None = None) -> list[Segment]:
        """Put every request into one segment, in order. An `obstacle` leaves them all to vLLM."""
        obstacle = obstacle or self._obstacle(batch)
        if obstacle and not self.vllm_can_read:
            raise compact_refusal(self.support.kind.format.name, obstacle.text)
        no_decode = self.switched_off.get(DECODE, obstacle)
        no_slice = self.switched_off.get(SLICE, obstacle)

        decodes = self._leading_decodes(batch)
        taken, reason = (range(0), no_decode) if no_decode else self._take(batch, decodes)
        segments = [Segment(DECODE, taken)] if taken else []
        if taken.stop < decodes.stop:
            segments.append(self._declined(DECODE, range(taken.stop, decodes.stop), reason))

        others = range(max(taken.stop, decodes.stop), batch.requests.stop)
        for is_decode, group in groupby(
            others, lambda i: batch.query_lens[i] <= self.longest_decode
        ):
            run = list(group)
            if is_decode:
                behind = range(run[0], run[-1] + 1)
                segments.append(self._declined(DECODE, behind, no_decode or _BEHIND))
                continue
            for request in run:
                one = range(request, request + 1)
                reason = no_slice or self._why_not_sliced(batch, request)
                segments.append(
                    self._declined(SLICE, one, reason) if reason else Segment(SLICE, one)
                )
        return segments

    def count(self, batch: Batch, segments: Iterable[Segment], layers: Hashable) -> None:
        """Report each token to the metrics, and log each reason for leaving any to vLLM once."""
        for path, requests, declined_by, reason in segments:
            if not (tokens := batch.count_tokens(requests)):
                continue
            if path != STOCK:
                metrics.count(path, tokens, layers=layers)
                continue
            assert declined_by and reason
            metrics.count(STOCK, tokens, reason.label, layers=layers)
            if declined_by not in self.switched_off:  # Start-up has already logged those.
                title = TITLES[declined_by]
                log.info_once(f"{title} leaves some requests to vLLM because {reason.text}")

    def _declined(self, by: str, requests: range, reason: Reason | None) -> Segment:
        """Fall back on vLLM's backend, or on sliced prefill if vLLM cannot read the cache."""
        return Segment(STOCK if self.vllm_can_read else SLICE, requests, by, reason)

    def _obstacle(self, batch: Batch) -> Reason | None:
        if batch.features:  # No path of ours supports any feature of a step.
            return batch.features[0].unsupported
        return _IMAGE if self.has_multimodal_mask and batch.has_image_tokens else None

    def _leading_decodes(self, batch: Batch) -> range:
        longest = self.longest_decode
        if batch.max_query_len <= longest:
            return batch.requests
        return range(len([*takewhile(lambda tokens: tokens <= longest, batch.query_lens)]))

    def _take(self, batch: Batch, decodes: range) -> tuple[range, Reason | None]:
        """Return the leading requests that decode attention takes, and why it leaves others."""
        is_mixed = decodes != batch.requests
        if not is_mixed and self._fits(decodes, batch.tokens):
            return decodes, None
        fitting, reason = decodes, None
        while not self._fits(fitting, batch.count_tokens(fitting)):
            fitting, reason = fitting[:-1], _LARGE
        if self.vllm_can_read and (reason or not is_mixed):
            return range(0), _LARGE
        if not is_mixed:
            return fitting, reason
        pays = sum(self._keys(batch, fitting)) * self.support.kind.token_bytes >= _MIN_MIXED_BYTES
        # On a compact cache, joining saves the gather even if the decodes alone would not pay.
        if (pays or not self.vllm_can_read) and self._may_join(batch, decodes.stop):
            return batch.requests, None
        return (fitting, reason) if pays else (range(0), _FEW_KEYS)

    def _fits(self, requests: range, tokens: int) -> bool:
        return len(requests) <= MAX_REQUESTS and tokens <= self.most_tokens

    def _keys(self, batch: Batch, requests: range) -> Iterable[int]:
        """Return an upper bound of the keys that each of these requests attends to."""
        known, window = batch.seq_lens, self.support.kind.window
        first, stop = requests.start, requests.stop
        lengths = known[first:stop] if known else [batch.max_seq_len] * len(requests)
        return [min(length, window) for length in lengths] if window else lengths

    def _may_join(self, batch: Batch, first: int) -> bool:
        """Return whether the requests from `first` on are small enough for the decodes' launch."""
        kind, prefills = self.support.kind, range(first, batch.requests.stop)
        lengths = zip(batch.query_lens[first:], self._keys(batch, prefills), strict=True)
        flops = 4 * kind.query_heads * kind.head_size * sum(q * keys for q, keys in lengths)
        saves_a_gather = not self.vllm_can_read and batch.max_query_len <= self.longest_ungathered
        return (
            kind.head_size <= LONGEST_WIDE_HEAD
            and batch.max_query_len <= self.longest_joining
            and batch.count_tokens(prefills) <= _MAX_JOINING_TOKENS
            and (saves_a_gather or flops <= _MAX_JOINING_FLOPS)
            and self._fits(batch.requests, batch.tokens)
        )

    def _why_not_sliced(self, batch: Batch, request: int) -> Reason | None:
        if not self.vllm_can_read:
            return None
        rules, speculates = (
            self.support.slicing,
            features.SPECULATION in self.support.engine.features,
        )
        if batch.seq_lens is None or (speculates and not batch.is_prefilling(request)):
            return _NO_LENGTHS
        length = batch.seq_lens[request]
        if batch.query_lens[request] < rules.min_query or length < rules.threshold:
            return _SHORT
        return None if rules.may_merge or length <= rules.chunk_size else _TOO_LONG
