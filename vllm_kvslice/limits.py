"""The sizes that the CUDA kernels take, without importing torch. csrc/attention/args.h agrees."""

MAX_REQUESTS = 2048
MAX_TOKENS = 2**17
SHORT_QUERY = 8  # A request with no more new tokens than this counts as a decode.
MAX_GROUPS = {64: 32, 128: 32, 256: 32, 512: 16}  # by head size, the query heads for each KV head
LONGEST_WIDE_HEAD = 256  # With a longer head, the kernel reads the keys again for every 16 rows.
COMPACT_HEAD_SIZES = (64, 128, 256)
BLOCK_MULTIPLE = 16
MAX_SOFTCAP = 1000  # The kernel's error in a capped logit grows with the cap.


def decode_fits(head_size: int, queries_per_key: int) -> bool:
    """Whether `paged_attention` takes these heads."""
    return queries_per_key <= MAX_GROUPS.get(head_size, 0)


def rope_fits(head_size: int, rotary_dim: int) -> bool:
    """Whether `rope_and_cache` takes these sizes: a warp holds a head, 16 or 4 elements a lane."""
    return any(
        head_size % share == 0 and rotary_dim % share == 0 and head_size <= 32 * share
        for share in (16, 4)
    )
