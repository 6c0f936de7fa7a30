"""The formats in which a KV cache can store its keys and values. This module needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class CacheFormat:
    """One way to store the key and the value of a token and KV head."""

    name: str
    key_bits: int  # of each element
    value_bits: int
    scale_bytes: int = 0  # that a token and head store besides their elements

    @property
    def vllm_can_read(self) -> bool:
        """Whether vLLM's own attention kernels understand these bytes."""
        return self.name not in COMPACT

    def token_bytes(self, head_size: int) -> int:
        """Return the bytes that the key and the value of one token and KV head take together."""
        return (self.key_bits + self.value_bits) * head_size // 8 + self.scale_bytes


# vLLM's formats bear torch's names for their elements.
FLOAT32 = CacheFormat("float32", 32, 32)
FLOAT16 = CacheFormat("float16", 16, 16)
BFLOAT16 = CacheFormat("bfloat16", 16, 16)
FP8_E4M3 = CacheFormat("float8_e4m3fn", 8, 8)
FP8_E5M2 = CacheFormat("float8_e5m2", 8, 8)
# Ours bear the names that `--kv-cache-dtype` takes. docs/compact.md specifies their bytes.
INT8 = CacheFormat("kvslice_int8", 8, 8, scale_bytes=8)
K8V4 = CacheFormat("kvslice_k8v4", 8, 4, scale_bytes=8)

COMPACT = {each.name: each for each in (INT8, K8V4)}
BY_NAME = {each.name: each for each in (FLOAT32, FLOAT16, BFLOAT16, FP8_E4M3, FP8_E5M2)} | COMPACT
