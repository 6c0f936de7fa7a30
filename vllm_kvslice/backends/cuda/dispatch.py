"""Who serves which requests of a step: decode attention, sliced prefill or vLLM. Pure Python.

A step that a CUDA graph may hold is given whole to one of them, and by its sizes alone.
"""

from collections.abc import Hashable, Sequence
from itertools import takewhile
from typing import NamedTuple

from vllm_kvslice import log, metrics
from vllm_kvslice.backends.cuda.step import Step
from vllm_kvslice.backends.cuda.support import features
from vllm_kvslice.backends.cuda.support.features import Engine, Reason
from vllm_kvslice.backends.cuda.support.verdicts import DECODE, SLICE, TITLES, Support
from vllm_kvslice.limits import LONGEST_WIDE_HEAD, MAX_REQUESTS, MAX_TOKENS
from vllm_kvslice.metrics import STOCK

# In a step with prefills, a call of our own must save more than it costs the host.
_MIN_MIXED_BYTES = 32 * 2**20
# Prefills up to this size in all join that call, which spares the host vLLM's. Beyond it, the
# backend's faster products matter more.
_MAX_JOINING_TOKENS, _MAX_JOINING_FLOPS = 512, 48e9

# For queries up to this long, widening a compact cache costs more than those products save.
_MAX_UNWIDENED_QUERY = 192

_FEW_KEYS = Reason(
    "mixed_step",
    f"their step has a prefill, and its decodes read under {_MIN_MIXED_BYTES >> 20} MiB a layer",
)
_LARGE = Reason(
    "large_batch", f"their step has more than {MAX_REQUESTS} requests, or too many tokens"
)
_BEHIND = Reason("behind_prefill", "they come after a prefill in their batch")
_SHORT = Reason("short_prefill", "their prefills are too short to gain from it")
_TOO_LONG = Reason("long_sequence", "their sequences are longer than the default chunk size")
_NO_LENGTHS = Reason("no_lengths", "vLLM has their exact lengths on the GPU only")


class Segment(NamedTuple):
    """Adjacent requests, and who serves them."""

    path: str  # DECODE, SLICE or STOCK
    rows: range


def most_decode_tokens(engine: Engine) -> int:
    """The most that one call of decode attention takes. Its workspace is sized for them."""
    decodes = min(engine.max_requests * engine.decode_len, engine.max_batched_tokens)
    return min(max(decodes, engine.graph_tokens) + _MAX_JOINING_TOKENS, MAX_TOKENS)


class Dispatcher:
    """Divides steps for one kind of layer."""

    def __init__(self, support: Support, key: Hashable) -> None:
        self.support = support
        self.key = key  # names the layers in the metrics, alike for all micro-batches
        self.longest_decode = support.engine.longest_decode
        self.most_tokens = most_decode_tokens(support.engine)
        self.has_multimodal_mask = features.MULTIMODAL_MASK in support.kind.features

    def divide(self, step: Step) -> list[Segment]:
        """Every row in one segment, in the batch's order."""
        if self._obstacle(step):
            return [Segment(STOCK, step.rows)]
        decodes = self._decodes(step) if self.support.allows(DECODE) else range(0)
        segments, start = [Segment(DECODE, decodes)] if decodes else [], decodes.stop
        for row in self._long_prefills(step, range(start, step.rows.stop)):
            segments += [Segment(STOCK, range(start, row))] * (start < row)
            segments.append(Segment(SLICE, range(row, start := row + 1)))
        if start < step.rows.stop or not segments:
            segments.append(Segment(STOCK, range(start, step.rows.stop)))
        return segments

    def count(self, step: Step, segments: Sequence[Segment], cause: Reason | None = None) -> None:
        """Report each token to the metrics. `cause` is why vLLM got more than `divide` left it."""
        for path, rows in segments:
            if path != STOCK:
                metrics.count(path, step.count_tokens(rows), layers=self.key)
                continue
            for concerned, row, tokens in self._left_over(step, rows):
                label = self._why_not(concerned, step, row, cause)
                metrics.count(STOCK, tokens, label, layers=self.key)

    def _obstacle(self, step: Step) -> Reason | None:
        if step.features:  # No path supports any feature of a step.
            return step.features[0].unsupported
        if self.has_multimodal_mask and step.has_image_tokens:
            return Reason(features.MULTIMODAL_MASK.label, "their step holds an image's tokens")
        return None

    def _decodes(self, step: Step) -> range:
        """The leading rows that decode attention takes."""
        if step.max_query_len <= self.longest_decode:
            return step.rows if self._fits(step.rows, step.tokens) else range(0)
        decodes = self._leading_decodes(step)
        if not (self._fits(decodes, step.count_tokens(decodes)) and self._pays(step, decodes)):
            return range(0)
        return step.rows if self._may_join(step, range(decodes.stop, step.rows.stop)) else decodes

    def _leading_decodes(self, step: Step) -> range:
        longest = self.longest_decode
        return range(len([*takewhile(lambda tokens: tokens <= longest, step.query_lens)]))

    def _fits(self, rows: range, tokens: int) -> bool:
        return len(rows) <= MAX_REQUESTS and tokens <= self.most_tokens

    def _keys(self, step: Step, rows: range) -> list[int]:
        """At most how many keys each of these requests attends to."""
        known, window = step.seq_lens, self.support.kind.window
        lengths = known[rows.start : rows.stop] if known else [step.max_seq_len] * len(rows)
        return [min(length, window) for length in lengths] if window else lengths

    def _pays(self, step: Step, decodes: range) -> bool:
        return sum(self._keys(step, decodes)) * self.support.kind.key_bytes >= _MIN_MIXED_BYTES

    def _may_join(self, step: Step, prefills: range) -> bool:
        """Whether these prefills are small enough to go into the decodes' call."""
        kind, tokens = self.support.kind, step.count_tokens(prefills)
        lengths = zip(step.query_lens[prefills.start :], self._keys(step, prefills), strict=True)
        pairs = sum(query_len * keys for query_len, keys in lengths)
        is_brief = bool(kind.compact) and step.max_query_len <= _MAX_UNWIDENED_QUERY
        return (
            kind.head_size <= LONGEST_WIDE_HEAD
            and tokens <= _MAX_JOINING_TOKENS
            and (is_brief or 4 * pairs * kind.query_heads * kind.head_size <= _MAX_JOINING_FLOPS)
            and self._fits(step.rows, step.tokens)
        )

    def _long_prefills(self, step: Step, rows: range) -> list[int]:
        rules = self.support.slicing
        may_be_long = rules.is_long(step.max_query_len, step.max_seq_len)
        if not (may_be_long and self.support.allows(SLICE) and (lengths := step.seq_lens)):
            return []
        long = (row for row in rows if rules.takes(step.query_lens[row], lengths[row]))
        return [row for row in long if self._has_exact_length(step, row)]

    def _has_exact_length(self, step: Step, row: int) -> bool:
        return features.SPECULATION not in self.support.engine.features or step.is_prefilling(row)

    def _left_over(self, step: Step, rows: range) -> list[tuple[str, int, int]]:
        """For requests that are left to vLLM: the path to ask why, a row, and its tokens.

        Decodes are many and alike, so one row stands for them all.
        """
        if step.max_query_len <= self.longest_decode:
            return [(DECODE, rows.start, step.count_tokens(rows))]
        lens, longest = step.query_lens, self.longest_decode
        found = [(SLICE, row, lens[row]) for row in rows if lens[row] > longest]
        if tokens := step.count_tokens(rows) - sum(tokens for *_, tokens in found):
            found.append((DECODE, next(row for row in rows if lens[row] <= longest), tokens))
        return found

    def _why_not(self, path: str, step: Step, row: int, cause: Reason | None) -> str:
        if not self.support.allows(path):
            return self.support.verdicts[path].label
        ask = self._why_not_decoded if path == DECODE else self._why_not_sliced
        reason = cause or self._obstacle(step) or ask(step, row)
        log.info_once(f"{TITLES[path]} leaves some requests to vLLM because {reason.text}")
        return reason.label

    def _why_not_decoded(self, step: Step, row: int) -> Reason:
        if step.max_query_len <= self.longest_decode:
            return _LARGE
        decodes = self._leading_decodes(step)
        if row not in decodes:
            return _BEHIND
        return _FEW_KEYS if self._fits(decodes, step.count_tokens(decodes)) else _LARGE

    def _why_not_sliced(self, step: Step, row: int) -> Reason:
        if step.seq_lens is None or not self._has_exact_length(step, row):
            return _NO_LENGTHS
        is_long = self.support.slicing.is_long(step.query_lens[row], step.seq_lens[row])
        return _TOO_LONG if is_long else _SHORT


class CompactDispatcher(Dispatcher):
    """Leaves nothing to vLLM. What decode attention does not take is widened, as SLICE."""

    def divide(self, step: Step) -> list[Segment]:
        if step.max_query_len <= self.longest_decode and self._fits(step.rows, step.tokens):
            return [Segment(DECODE, step.rows)]
        decodes = self._leading_decodes(step)
        while not self._fits(decodes, step.count_tokens(decodes)):
            decodes = decodes[:-1]
        prefills = range(decodes.stop, step.rows.stop)
        if step.max_query_len > self.longest_decode and self._may_join(step, prefills):
            return [Segment(DECODE, step.rows)]
        if step.max_query_len > self.longest_decode and not self._pays(step, decodes):
            return [Segment(SLICE, step.rows)]
        segments = Segment(DECODE, decodes), Segment(SLICE, prefills)
        return [segment for segment in segments if step.count_tokens(segment.rows)]
