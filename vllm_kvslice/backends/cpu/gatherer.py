"""This module copies a request's cache blocks into one tensor, for attention on the CPU."""

from collections.abc import Callable

from torch import Tensor


class Gatherer:
    """One step's requests are gathered in turn, into the same buffer.

    A block that is already in its place stays there. So when requests that follow each other share
    a prefix, it is copied and dequantised only once.
    """

    def __init__(self, kv_cache: Tensor, read: Callable[[Tensor], Tensor], longest: int) -> None:
        """`read` turns one block of `kv_cache` into [Hkv, N, 2D]. No request exceeds `longest`."""
        self._cache, self._read = kv_cache, read
        sample = read(kv_cache[0])
        heads, self._size, width = sample.shape
        self._buffer = sample.new_empty(heads, -(-longest // self._size) * self._size, width)
        self._blocks: dict[int, int] = {}  # This says which block each place of the buffer holds.

    def gather(self, blocks: Tensor, start: int, stop: int, *later: Tensor) -> Tensor:
        """Return a request's tokens from `start` to `stop`, and then `later`, as [1, Hkv, n, 2D].

        `blocks` is the request's row of the block table. The next call overwrites the result.
        """
        size = self._size
        first = start // size
        for place, block in enumerate(blocks[first : -(-stop // size)].tolist(), first):
            if self._blocks.get(place) != block:
                self._buffer[:, place * size : (place + 1) * size] = self._read(self._cache[block])
                self._blocks[place] = block
        for tokens in later:
            self._blocks = {at: block for at, block in self._blocks.items() if at < stop // size}
            self._buffer[:, stop : stop + tokens.shape[1]] = tokens
            stop += tokens.shape[1]
        return self._buffer[None, :, start:stop]
