"""The sizes that `plan_attention` and `paged_attention` take. csrc/attention/args.h agrees."""

MAX_REQUESTS = 2048
MAX_QUERY_LEN = 8
MAX_TOKENS = MAX_REQUESTS * MAX_QUERY_LEN
MAX_GROUP = 32  # query heads for each KV head
HEAD_SIZES = (64, 128, 256)
BLOCK_MULTIPLE = 16
