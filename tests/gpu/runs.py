"""The engines that the GPU tests start. A run is compared with "<its first word> stock"."""

from vllm_kvslice import backends

STOCK = {"VLLM_KVSLICE_ENABLED": "0"}
PAGED = {"VLLM_KVSLICE_LAYOUT": "paged"}
UNMERGED = {"VLLM_KVSLICE_FAST": "1", "VLLM_HPU_FSDPA_SLICE_SEQ_LEN_THLD": "1024"}
FAST = UNMERGED | {"VLLM_HPU_FSDPA_SLICE_CHUNK_SIZE": "2048"}
FP8 = {"kv_cache_dtype": "fp8"}
ENGINE = {
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "max_model_len": 5120,
    "max_num_batched_tokens": 1024,
    "max_num_seqs": 8,
    "max_logprobs": -1,
    "gpu_memory_utilization": 0.02,
    "kv_cache_memory_bytes": 2**29,
    "compilation_config": {
        "cudagraph_capture_sizes": [1, 2, 4, 8, 64],
        # Kernels chosen by timing would differ between engines, and so would their rounding.
        "inductor_compile_config": {"deterministic": True},
    },
}
SMALL_CACHE = {"block_size": 16, "num_gpu_blocks_override": 340}
PROFILED = {
    "kv_cache_memory_bytes": None,
    "gpu_memory_utilization": 0.6,
    "num_gpu_blocks_override": 400,
    "enforce_eager": True,
}
# As in plain `vllm serve`, which from vLLM 0.34 maps the cache's blocks only as they are used.
# Only one run can have it: vLLM would take another's cache for memory that it had used itself.
NO_CACHE_SIZE = {"block_size": 16, "kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.3}
# One graph serves prefills and decodes alike.
FULL_GRAPHS = {"compilation_config": ENGINE["compilation_config"] | {"cudagraph_mode": "FULL"}}

# name: (model, environment, engine arguments)
FIRST = {
    "qwen3 stock": ("qwen3", STOCK, {}),
    "qwen3 flash": ("qwen3", {}, {}),
    "qwen3 paged": ("qwen3", PAGED, {}),
    "qwen3 fast": ("qwen3", FAST, SMALL_CACHE),
    "qwen3-fp8 stock": ("qwen3", STOCK, FP8 | {"attention_backend": "CUSTOM"}),
    "qwen3-fp8 flash": ("qwen3", {}, FP8 | {"attention_backend": "CUSTOM"}),
    "qwen3-fp8 paged": ("qwen3", PAGED, FP8),
    "qwen3-fp8 fast": ("qwen3", FAST, FP8),
    "llama stock": ("llama", STOCK, {}),
    "llama fast": ("llama", FAST, SMALL_CACHE),
    "llama unmerged": ("llama", UNMERGED, {}),
    "llama in full graphs": ("llama", UNMERGED, FULL_GRAPHS),
    "window stock": ("window", STOCK, {}),
    "window fast": ("window", FAST, {}),
}
# These start once the first have ended. Some need the compile cache that those fill, and vLLM's
# memory profiling needs a GPU whose other users hold still. Eager runs are short, so they fit here.
SECOND = {
    "qwen3 stock again": FIRST["qwen3 stock"],
    "qwen3 flash again": FIRST["qwen3 flash"],
    "qwen3 fast again": FIRST["qwen3 fast"],
    "qwen3 unsized fast": ("qwen3", FAST, NO_CACHE_SIZE),
    "qwen3 broken": ("qwen3", {}, {"broken": True, "enforce_eager": True}),
    "wide stock": ("40 heads", STOCK, PROFILED),
    "wide sliced": ("40 heads", FAST, PROFILED),
    "wide paged": ("40 heads", PAGED, {"enforce_eager": True}),
}
if backends.vllm_release() >= (0, 32, 0):  # Earlier ones refuse it.
    FIRST["window paged"] = ("window", PAGED, {})
RUNS = FIRST | SECOND
# `kvslice explain` is asked about these too, with the same flags.
EXPLAINED = ["qwen3-fp8 fast", "window fast", "wide sliced"]
