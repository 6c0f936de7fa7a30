"""The formats in which a KV cache can store its keys and values. This module needs no torch.

To add a format, give it an object here and an entry in csrc/formats/formats.h. If no existing codec
can write and gather it, also add one to csrc/formats/ and to `CODECS` in ops/reference.py.
"""

from dataclasses import dataclass
from enum import IntEnum


class Codec(IntEnum):
    """A codec is the code that writes a format and gathers from it. C++ calls this `CodecKind`."""

    COPY = 0  # The elements are stored unchanged.
    FP8 = 1  # The elements are divided by the layer's scale and rounded to 8-bit floats.
    COMPACT = 2  # Each key and value is rotated, and stored as integer codes with its own scale.
    TILED = 3  # As COMPACT, but a tile of tokens is encoded at once, around its mean key.


@dataclass(frozen=True)
class CacheFormat:
    """A format is one way to store the key and the value of a token and KV head."""

    name: str
    number: int  # The ops pass this value of the enum `CacheFormat` to C++.
    codec: Codec
    kv_cache_dtype: str  # The write ops select the format by this name.
    key_bits: int  # These two count the bits of one element.
    value_bits: int
    scale_bytes: int = 0  # A token's key and value store their scales in this many bytes.
    # Decode attention reads heads of these sizes. A compact format cannot store any other size.
    head_sizes: tuple[int, ...] = ()
    tile_tokens: int = 16  # This must divide the block size.
    center_bits: int = 0  # A tile stores a centre for its keys, with this many bits an element.
    # Up to this many of a request's latest tokens are read from a second cache, in 16 bits. It
    # must be at least `tile_tokens`, because a tile has no codes until it is complete.
    recent_tokens: int = 0

    @property
    def vllm_can_read(self) -> bool:
        """Return whether vLLM's own attention kernels understand these bytes."""
        return self.codec in (Codec.COPY, Codec.FP8)

    @property
    def dtype_name(self) -> str:
        """Return the name of the torch dtype of a cache tensor in this format."""
        return self.name if self.vllm_can_read else "uint8"

    def token_bytes(self, head_size: int) -> int:
        """Return the bytes that the key and the value of one token and KV head take together."""
        center = self.center_bits * head_size // self.tile_tokens
        return ((self.key_bits + self.value_bits) * head_size + center) // 8 + self.scale_bytes


_UP_TO_256, _UP_TO_512 = (64, 128, 256), (64, 128, 256, 512)

# vLLM's formats are named after the torch dtype of their elements.
FLOAT32 = CacheFormat("float32", 0, Codec.COPY, "auto", 32, 32)
FLOAT16 = CacheFormat("float16", 1, Codec.COPY, "auto", 16, 16, head_sizes=_UP_TO_512)
BFLOAT16 = CacheFormat("bfloat16", 2, Codec.COPY, "auto", 16, 16, head_sizes=_UP_TO_512)
FP8_E4M3 = CacheFormat("float8_e4m3fn", 3, Codec.FP8, "fp8_e4m3", 8, 8, head_sizes=_UP_TO_512)
FP8_E5M2 = CacheFormat("float8_e5m2", 4, Codec.FP8, "fp8_e5m2", 8, 8)
# Our formats have the names that `--kv-cache-dtype` takes. docs/compact.md specifies their bytes.
INT8 = CacheFormat("kvslice_int8", 5, Codec.COMPACT, "kvslice_int8", 8, 8, 8, _UP_TO_256)
K8V4 = CacheFormat("kvslice_k8v4", 6, Codec.COMPACT, "kvslice_k8v4", 8, 4, 8, _UP_TO_256)
INT4 = CacheFormat(
    "kvslice_int4", 7, Codec.TILED, "kvslice_int4", 5, 3, 4, _UP_TO_256,
    tile_tokens=64, center_bits=16, recent_tokens=96,
)  # fmt: skip

BY_NAME = {
    each.name: each for each in (FLOAT32, FLOAT16, BFLOAT16, FP8_E4M3, FP8_E5M2, INT8, K8V4, INT4)
}
BY_NUMBER = {each.number: each for each in BY_NAME.values()}
COMPACT = {name: each for name, each in BY_NAME.items() if not each.vllm_can_read}
