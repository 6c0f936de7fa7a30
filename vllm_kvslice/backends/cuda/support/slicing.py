"""This module decides which prefills are sliced on CUDA, and sizes the gather's workspace."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from vllm_kvslice import formats
from vllm_kvslice.backends.cuda.support.features import Engine, LayerKind
from vllm_kvslice.settings import Settings

# One slice is faster than several, and its result is rounded only once. But the workspace takes its
# memory from the KV cache, so it has a default limit in tokens, or in bytes on a compact cache.
DEFAULT_CHUNK_SIZE = 128 * 1024
_COMPACT_WORKSPACE_BYTES = 512 * 2**20
# The gather costs the same for any query, whereas the gain grows with the query's length.
_MIN_QUERY = 2048
# On smaller fp8 heads, FlashAttention 3 is as fast in fp8, which needs half the workspace.
_MIN_HEAD_TO_CONVERT = 128
# FlashAttention 3 reads pages as fast as contiguous keys only if the page size is a multiple of its
# KV tile. This maps a head size to such a page size, for 16-bit keys. With any other head, each
# request is gathered by itself.
_PAGE_SIZES = {64: 128, 128: 128, 256: 320}
_DEFAULT_PAGE_SIZE = 128


@dataclass(frozen=True)
class Slicing:
    """These are the rules of sliced prefill for one kind of layer."""

    # A sliced sequence has at least this many tokens, and its query at least `min_query`.
    threshold: int
    min_query: int
    chunk_size: int
    may_merge: bool  # If false, a sequence longer than `chunk_size` is left to vLLM.
    stays_fp8: bool  # If false, the workspace holds 16-bit keys and values.
    may_batch: bool  # Several requests may share the workspace and one call of FlashAttention.
    page_size: int
    pages: int

    @classmethod
    def of(cls, settings: Settings, engine: Engine, kind: LayerKind) -> "Slicing":
        asked, size = settings.cuda_prefill(engine.max_batched_tokens), kind.head_size
        stays_fp8 = kind.format == formats.FP8_E4M3 and size < _MIN_HEAD_TO_CONVERT
        page_size = _PAGE_SIZES.get(size, _DEFAULT_PAGE_SIZE)
        longest = engine.max_model_len + engine.decode_len
        if kind.format.vllm_can_read:
            default, requests = DEFAULT_CHUNK_SIZE, 1
        else:  # Every prefill is gathered, so a step can have many.
            token_bytes = kind.kv_heads * formats.BFLOAT16.token_bytes(size)
            default, requests = _COMPACT_WORKSPACE_BYTES // token_bytes, engine.max_requests
        chunk_size = asked.chunk_size or default
        # A step's queries and a window always fit, because one call must see all their keys.
        needed = engine.max_batched_tokens + engine.decode_len + (kind.window or 0)
        tokens = max(chunk_size, min(needed, longest))
        return cls(
            threshold=asked.threshold,
            # A query as short as a decode's may replay a CUDA graph, which has no gather.
            min_query=max(min(asked.threshold // 4, _MIN_QUERY), engine.longest_decode + 1),
            chunk_size=chunk_size,
            may_merge=bool(asked.chunk_size) or not kind.format.vllm_can_read,
            stays_fp8=stays_fp8,
            may_batch=size in _PAGE_SIZES and not stays_fp8,
            page_size=page_size,
            pages=min(-(-tokens // page_size), requests * -(-longest // page_size)),
        )

    @property
    def workspace_tokens(self) -> int:
        return self.page_size * self.pages

    def caveat(self, max_model_len: int) -> str | None:
        """Return what happens to the longest prefills, or None if they all fit one slice."""
        if self.may_merge and max_model_len > self.workspace_tokens:
            return (
                f"a prefill beyond {self.workspace_tokens} tokens is merged from slices, which "
                "rounds it once more than vLLM does"
            )
        if not self.may_merge and max_model_len > self.chunk_size:
            return f"prefill is not sliced beyond {self.chunk_size} tokens, but left to vLLM"
        return None

    def pages_for(self, keys: int) -> int:
        return -(-keys // self.page_size)

    def batches(self, keys: Mapping[int, int]) -> Iterator[range]:
        """Group adjacent requests whose keys fit the workspace together, given each one's keys.

        A request that does not fit even by itself forms a batch of its own.
        """
        first, used = min(keys), 0
        for request, count in keys.items():
            fits = self.may_batch and used + self.pages_for(count) <= self.pages
            if request > first and not fits:
                yield range(first, request)
                first, used = request, 0
            used += self.pages_for(count)
        yield range(first, max(keys) + 1)
