"""The engines that the GPU tests start. A run is compared with "<its first word> stock"."""

from vllm_kvslice import backends
from vllm_kvslice.backends import recent

STOCK = {"VLLM_KVSLICE_ENABLED": "0"}
PAGED = {"VLLM_KVSLICE_LAYOUT": "paged"}
UNMERGED = {
    "VLLM_KVSLICE_FAST": "1",
    "VLLM_KVSLICE_DECODE": "1",  # Start-up's speed check means little on a GPU that many share.
    "VLLM_KVSLICE_PREFILL_THRESHOLD": "1024",
}
FAST = UNMERGED | {"VLLM_KVSLICE_PREFILL_CHUNK_SIZE": "2048"}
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
    "gpu_memory_utilization": 0.4,
    "num_gpu_blocks_override": 400,
    "enforce_eager": True,
}
# As in plain `vllm serve`, which from vLLM 0.34 maps the cache's blocks only as they are used.
# A wave can have only one such run, because vLLM would count another's cache as its own memory.
NO_CACHE_SIZE = {"kv_cache_memory_bytes": None, "gpu_memory_utilization": 0.3}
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
    "qwen3-fp8 fast": ("qwen3", FAST, FP8 | {"attention_config": {"flash_attn_version": 3}}),
    "qwen3-fp8 divided": ("qwen3", FAST, FP8 | {"splits_mixed_steps": True}),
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
    "qwen3 unsized fast": ("qwen3", FAST, NO_CACHE_SIZE | {"block_size": 16}),
    "qwen3 broken": ("qwen3", {}, {"broken": True, "enforce_eager": True}),
    "wide stock": ("40 heads", STOCK, PROFILED),
    "wide sliced": ("40 heads", FAST, PROFILED),
    "wide paged": ("40 heads", PAGED, {"enforce_eager": True}),
}
if backends.vllm_release() >= (0, 32, 0):  # Earlier ones refuse it.
    FIRST["window paged"] = ("window", PAGED, {})

# For test_decode_engine.py. These start with the first, and spare the time of torch.compile.
GRAPHS = {
    "compilation_config": {
        "mode": 0,
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "cudagraph_capture_sizes": [1, 2, 4, 8, 16, 32],
    }
}
EAGER = {"enforce_eager": True}
NGRAM = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_min": 1,
    "prompt_lookup_max": 3,
}
LONG_DRAFTS = {
    "speculative_config": NGRAM | {"num_speculative_tokens": 15},
    "compilation_config": GRAPHS["compilation_config"] | {"cudagraph_capture_sizes": [16, 48, 80]},
}
DRAFT = {"method": "draft_model", "num_speculative_tokens": 3}  # The model drafts for itself.
LORA = {"enable_lora": True, "max_lora_rank": 8}
CROWD = {
    "traffic": "crowd",
    "max_num_seqs": 256,
    "max_num_batched_tokens": 4096,
    "compilation_config": GRAPHS["compilation_config"]
    | {"cudagraph_capture_sizes": [16, 128, 256]},
}
TURNS = {"traffic": "turns", "max_num_seqs": 16, "max_num_batched_tokens": 128}
DECODING = {
    "gemma stock": ("gemma", STOCK, GRAPHS),
    "gemma ours": ("gemma", UNMERGED, GRAPHS),
    "glm stock": ("glm", STOCK, EAGER),
    "glm ours": ("glm", UNMERGED, EAGER),
    "sinks stock": ("sinks", STOCK, GRAPHS),
    "sinks ours": ("sinks", UNMERGED, GRAPHS),
    "plain stock": ("qwen3", STOCK, EAGER),
    "plain ngram": ("qwen3", UNMERGED, GRAPHS | {"speculative_config": NGRAM}),
    "plain 15 drafts": ("qwen3", UNMERGED, LONG_DRAFTS),
    "plain draft": ("qwen3", UNMERGED, GRAPHS | {"speculative_config": DRAFT}),
    "plain offloading": ("qwen3", UNMERGED, GRAPHS | {"kv_offloading_size": 0.25}),
    "lora stock": ("qwen3", STOCK, EAGER | LORA),
    "lora ours": ("qwen3", UNMERGED, LORA),
    "turns stock": ("qwen3", STOCK, EAGER | TURNS),
    "turns ours": ("qwen3", UNMERGED, GRAPHS | TURNS),
    "crowd stock": ("qwen3", STOCK, CROWD),
    "crowd ours": ("qwen3", UNMERGED, CROWD),
    "crowd unshared": ("qwen3", UNMERGED | {"VLLM_KVSLICE_SHARE": "0"}, CROWD),
    "crowd tight": ("qwen3", UNMERGED, CROWD | SMALL_CACHE),
}
if backends.vllm_release() >= (0, 34, 0):  # With breakable graphs; 0.26 has no text-only Qwen3.5.
    HYBRID = {"additional_config": {"gdn_prefill_backend": "triton"}}
    DECODING = {
        "qwen3.5 stock": ("qwen3.5", STOCK, HYBRID),
        "qwen3.5 ours": ("qwen3.5", UNMERGED, HYBRID),
    } | DECODING
if backends.vllm_release() >= (0, 36, 0):
    DECODING |= {
        "gemma4 stock": ("gemma4", STOCK, EAGER),
        "gemma4 ours": ("gemma4", UNMERGED, GRAPHS),
    }


def on_backend(name, backend, in_16_bits, in_fp8):
    """A window, sinks and speculation in 16 bits; a crowd that shares prefixes in fp8."""
    chosen = {"attention_backend": backend}
    crowd = chosen | CROWD | FP8
    return {
        f"{name} stock": (in_16_bits, STOCK, chosen | EAGER),
        f"{name} ours": (in_16_bits, UNMERGED, chosen | GRAPHS),
        f"{name} ngram": (in_16_bits, UNMERGED, chosen | GRAPHS | {"speculative_config": NGRAM}),
        f"{name}-fp8 stock": (in_fp8, STOCK, crowd | EAGER),
        f"{name}-fp8 crowd": (in_fp8, UNMERGED, crowd),
    }


# For test_adapters_engine.py.
ADAPTERS = on_backend("triton", "TRITON_ATTN", "window sinks", "qwen3")
if backends.vllm_release() >= (0, 36, 0):  # For FlashInfer's sinks on Hopper, and the composite.
    ADAPTERS |= on_backend("flashinfer", "FLASHINFER", "window sinks", "qwen3")
    ADAPTERS |= on_backend("composite", "TRITON_FLASH_ATTN", "image", "image")  # no sinks
for group in (DECODING, ADAPTERS):
    for name, (model, variables, arguments) in group.items():
        if variables is not STOCK:
            group[name] = model, variables, arguments | {"splits_mixed_steps": True}

# For test_compact_engine.py. These need no variable.
INT8, IN_PIECES = {"kv_cache_dtype": "kvslice_int8"}, {"VLLM_KVSLICE_PREFILL_CHUNK_SIZE": "2048"}
COMPACT = {}
if backends.vllm_release() >= backends.COMPACT_VLLM:
    SKIPPING = {"kv_cache_dtype_skip_layers": ["1"]}
    ONE_PREFIX = HYBRID | EAGER | {"traffic": "turns"}
    COMPACT = {
        "qwen3.5 int8": ("qwen3.5", {}, INT8 | HYBRID),
        "llama int8": ("llama", IN_PIECES, INT8 | SMALL_CACHE),
        "qwen3 int8": ("qwen3", {}, INT8 | {"splits_mixed_steps": True}),
        "gemma int8": ("gemma", {}, INT8 | GRAPHS),
        "gpt-oss stock": ("window sinks", STOCK, EAGER),
        "gpt-oss int8": ("window sinks", {}, INT8 | GRAPHS),
        "plain int8 draft": ("qwen3", {}, INT8 | GRAPHS | {"speculative_config": DRAFT}),
        "plain int8 ngram": ("qwen3", {}, INT8 | LONG_DRAFTS),
        "plain int8 offloading": ("qwen3", {}, INT8 | GRAPHS | {"kv_offloading_size": 0.25}),
        "plain int8 skipping": ("qwen3", {}, INT8 | EAGER | SKIPPING),
        "gemma int8 skipping": ("gemma", {}, INT8 | GRAPHS | SKIPPING),
        "hybrid stock": ("qwen3.5", STOCK, ONE_PREFIX),
        "hybrid int8": ("qwen3.5", {}, INT8 | ONE_PREFIX),
        "hybrid int8 skipping": ("qwen3.5", {}, INT8 | ONE_PREFIX | SKIPPING),
        "llama int8 skipping by itself": ("huge keys", {}, INT8),
        "lora int8": ("qwen3", {}, INT8 | EAGER | LORA),
        "crowd int8": ("qwen3", {}, INT8 | CROWD),
        "crowd k8v4": ("qwen3", {}, CROWD | {"kv_cache_dtype": "kvslice_k8v4"}),
    }

# For test_int4_engine.py.
INT4, TILED = {"kv_cache_dtype": "kvslice_int4"}, {}
if backends.vllm_release() >= recent.OLDEST_VLLM:
    # These drafters have random weights, so the target rejects nearly all that they propose.
    UNTRAINED = {"num_speculative_tokens": 3, "draft_load_config": {"load_format": "dummy"}}
    EAGLE, MTP = ({"speculative_config": UNTRAINED | {"method": x}} for x in ("eagle", "mtp"))
    OFFLOADING = {"kv_offloading_size": 0.25, "traffic": "repeats"}
    TILED = {
        "qwen3.5 int4": ("qwen3.5", {}, INT4 | HYBRID),
        "qwen3 int4": ("qwen3", {}, INT4 | {"splits_mixed_steps": True}),
        "llama int4": ("llama", IN_PIECES, INT4 | {"enable_sleep_mode": True}),
        "llama int4 eagle": ("llama", {}, INT4 | GRAPHS | EAGLE),
        "gemma int4": ("gemma", {}, INT4 | GRAPHS),
        "sinks int4": ("sinks", {}, INT4 | GRAPHS),
        "plain int4 draft": ("qwen3", {}, INT4 | GRAPHS | {"speculative_config": DRAFT}),
        "plain int4 ngram": ("qwen3", {}, INT4 | LONG_DRAFTS),
        "plain int4 offloading": ("qwen3", {}, INT4 | GRAPHS | OFFLOADING),
        "plain int4 skipping": ("qwen3", {}, INT4 | EAGER | SKIPPING),
        "plain int4 unsized": ("qwen3", {}, INT4 | GRAPHS | NO_CACHE_SIZE),
        "hybrid int4": ("qwen3.5", {}, INT4 | ONE_PREFIX),
        "hybrid int4 mtp": ("qwen3.5", {}, INT4 | ONE_PREFIX | MTP),
        "crowd int4": ("qwen3", {}, INT4 | CROWD),
        "crowd int4 tight": ("qwen3", {}, INT4 | CROWD | {"num_gpu_blocks_override": 200}),
    }
RUNS = ADAPTERS | TILED | COMPACT | FIRST | SECOND | DECODING
# Each wave starts when the one before it has ended.
THIRD = ["plain int4 unsized"]
WAVES = [[name for name in RUNS if name not in [*SECOND, *THIRD]], SECOND, THIRD]
# `kvslice explain` is asked about these too, with the same flags.
EXPLAINED = ["qwen3-fp8 fast", "window fast", "wide sliced"]
