"""The sizes that the CUDA kernels accept. This module needs no torch.

tests/ops/test_headers.py checks these values against csrc/attention/args.h.
"""

MAX_REQUESTS = 2048
MAX_TOKENS = 2**17
SHORT_QUERY = 8  # A request with no more new tokens than this counts as a decode.
# For each head size, this many query heads may share a KV head.
MAX_GROUPS = {64: 32, 128: 32, 256: 32, 512: 16}
LONGEST_WIDE_HEAD = 256  # With a longer head, the kernel reads the keys again for every 16 rows.
BLOCK_MULTIPLE = 16
MAX_SOFTCAP = 1000  # The kernel's error in a capped logit grows with the cap.


def decode_fits(head_size: int, queries_per_key: int) -> bool:
    """Return whether `paged_attention` accepts these heads."""
    return queries_per_key <= MAX_GROUPS.get(head_size, 0)


def rope_fits(head_size: int, rotary_dim: int) -> bool:
    """Return whether `rope_and_cache` accepts these sizes.

    The kernel holds a head within one warp, with either 16 or 4 elements in each lane.
    """
    return any(
        head_size % per_lane == 0 and rotary_dim % per_lane == 0 and head_size <= 32 * per_lane
        for per_lane in (16, 4)
    )
