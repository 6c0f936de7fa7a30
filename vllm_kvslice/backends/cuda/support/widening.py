"""How prefills on a compact cache share the workspace into which their keys are widened."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from vllm_kvslice.backends.cuda.support.features import Engine, LayerKind

_WORKSPACE_BYTES = 512 * 2**20
# FlashAttention 3 reads pages as fast as contiguous keys if its own tile divides them.
_PAGE_TOKENS = {64: 128, 128: 128, 256: 320}


@dataclass(frozen=True)
class Widening:
    page: int  # tokens
    pages: int  # in the workspace

    @classmethod
    def of(cls, engine: Engine, kind: LayerKind, tokens: int | None = None) -> "Widening":
        """`tokens` replaces the default size. A step's queries and a window always fit."""
        page, longest = _PAGE_TOKENS[kind.head_size], engine.max_model_len + engine.decode_len
        wanted = tokens or _WORKSPACE_BYTES // (4 * kind.kv_heads * kind.head_size)
        least = min(engine.max_batched_tokens + engine.decode_len + (kind.window or 0), longest)
        most = engine.max_requests * -(-longest // page)
        return cls(page, min(-(-max(wanted, least) // page), most))

    @property
    def tokens(self) -> int:
        return self.page * self.pages

    def count(self, keys: int) -> int:
        """The pages that hold so many keys."""
        return -(-keys // self.page)

    def batches(self, keys: Mapping[int, int]) -> Iterator[range]:
        """Runs of rows whose keys fit together. A row that does not fit even alone stays alone."""
        first, held = min(keys), 0
        for row, count in keys.items():
            if row > first and held + self.count(count) > self.pages:
                yield range(first, row)
                first, held = row, 0
            held += self.count(count)
        yield range(first, max(keys) + 1)
