"""Which prefills are long enough to slice on CUDA."""

from dataclasses import dataclass, replace
from typing import Any

from vllm_kvslice.backends.cuda.support.features import Engine
from vllm_kvslice.settings import Settings, SliceSettings

# One slice is faster than several, and its result is rounded only once. The bound is for the
# workspace, which the KV cache pays for.
DEFAULT_CHUNK_SIZE = 128 * 1024
# Gathering costs the same for any query, and the gain grows with the query's length.
_MIN_QUERY = 2048
MIN_WIDENED_HEAD = 128  # Smaller fp8 heads are as fast unwidened, in half the workspace.
MIN_HEAD_BESIDE_FLASH_4 = 256  # On smaller fp8 heads it is faster than the widened prefill.


def _first_set(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def resolve(chosen: Settings, max_batched_tokens: int) -> SliceSettings:
    """CUDA's own variables win over the ones that govern slicing on every device."""
    on_cuda = replace(
        chosen,
        slice_enabled=_first_set(chosen.prefill, chosen.slice_enabled, chosen.fast or None),
        slice_threshold=_first_set(chosen.prefill_threshold, chosen.slice_threshold),
        slice_chunk_size=_first_set(chosen.prefill_chunk_size, chosen.slice_chunk_size),
    )
    return on_cuda.slicing(max_batched_tokens, default_chunk_size=DEFAULT_CHUNK_SIZE)


@dataclass(frozen=True)
class Slicing:
    threshold: int
    min_query: int
    chunk_size: int
    longest_slice: int  # The workspace holds this many tokens.
    may_merge: bool

    @classmethod
    def of(cls, chosen: Settings, engine: Engine) -> "Slicing":
        resolved = resolve(chosen, engine.max_batched_tokens)
        size, longest = resolved.chunk_size, engine.max_model_len
        # A prefill no longer than a decode may replay the decodes' CUDA graph, which has no slice.
        shortest = engine.longest_decode + 1
        return cls(
            threshold=resolved.threshold,
            min_query=max(min(resolved.threshold // 4, _MIN_QUERY), shortest),
            chunk_size=size,
            longest_slice=min(max(size, engine.max_batched_tokens), longest),
            may_merge=bool(chosen.prefill_chunk_size or chosen.slice_chunk_size) and longest > size,
        )

    def caveat(self, max_model_len: int) -> str | None:
        """The warning about prefills longer than a chunk, or None if there can be none."""
        if max_model_len <= self.chunk_size:
            return None
        if not self.may_merge:
            return f"prefill is not sliced beyond {self.chunk_size} tokens, but left to vLLM"
        return (
            f"a prefill beyond {self.chunk_size} tokens is merged from slices, which rounds it "
            "once more than vLLM does"
        )

    def is_long(self, query_len: int, seq_len: int) -> bool:
        return query_len >= self.min_query and seq_len >= self.threshold

    def takes(self, query_len: int, seq_len: int) -> bool:
        return self.is_long(query_len, seq_len) and (self.may_merge or seq_len <= self.chunk_size)
