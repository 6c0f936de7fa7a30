"""The models, GPUs, flags and variables that the tests ask `explain` about."""

import json

from scripts import support_table
from tests.explain.families import FAMILIES, family
from vllm_kvslice import backends, settings
from vllm_kvslice.explain.estimate.report import caches

IS_NEWEST = backends.vllm_release() == backends.NEWEST_VLLM
QWEN3, FAST = FAMILIES["Qwen3"], {settings.FAST: "1"}
NGRAM = json.dumps({"method": "ngram", "num_speculative_tokens": 3})
CACHING = "--enable-prefix-caching"  # vLLM 0.26 leaves it off for a hybrid model.
INT8 = ["--kv-cache-dtype", "kvslice_int8"]
# The bits of a dense layer's weights and of an expert's, once vLLM has loaded them.
ONLINE_BITS = {"fp8": (8, 8), "mxfp8": (8.25, 8.25), "experts_int8": (16, 8)}
ONLINE_BITS |= {"mxfp4": (4.25, 4.25)} if IS_NEWEST else {}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
TRANSFER = json.dumps({"kv_connector": "ExampleConnector", "kv_role": "kv_both"})
EXAMPLE_CONNECTOR = ["--kv-transfer-config", TRANSFER]
DRAFTS = ["draft_model", "eagle"]
GEMMA = "Gemma 4" if IS_NEWEST else "Gemma 3"
IMAGES, SPARSE = FAMILIES[f"{GEMMA}, with images"], FAMILIES["DeepSeek-V3.2"]


def drafted(method):
    speculation = {"method": method, "model": "$MODEL", "num_speculative_tokens": 3}
    return FAMILIES["Llama 3"], "H100", ["--speculative-config", json.dumps(speculation)], FAST


def limited(**limits):
    return IMAGES, "H100", ["--limit-mm-per-prompt", json.dumps(limits)], FAST


QUESTIONS = {
    **{(name, "H100"): support_table.QUESTIONS[name, "H100"] for name in FAMILIES},
    **{
        (name, "8 ranks"): (config, "H100", ["-tp", "8"], FAST) for name, config in FAMILIES.items()
    },
    "sparse on ampere": (SPARSE, "A100", ["-tp", "8"], FAST),
    "draft_model": drafted("draft_model"),
    "eagle": drafted("eagle"),
    "language model only": (IMAGES, "H100", ["--language-model-only"], FAST),
    "no media": limited(image=0, video=0, audio=0),
    "video only": limited(image=0),
    "fast": (QWEN3, "H100", [], FAST),
    "compact": (QWEN3, "A100", [*INT8, "-tp", "2"], {}),
    "connector": (QWEN3, "H100", EXAMPLE_CONNECTOR, {}),
    "compact with a connector": (QWEN3, "H100", [*INT8, *EXAMPLE_CONNECTOR], {}),
    "compact with images": (IMAGES, "H100", INT8, {}),
    "default": (QWEN3, "H100", [], {}),
    "16 ranks": (QWEN3, "H200", ["-tp", "16", "--port", "80"], FAST),
    "experts": (FAMILIES["GLM-4.7"], "H200", ["-tp", "2", "--enable-expert-parallel"], FAST),
    "3 ranks": (QWEN3, "H200", ["-tp", "3"], FAST),
    "bad flag": (QWEN3, "H200", ["--no-such-flag"], FAST),
    "ampere": (QWEN3, "A100", [], FAST),
    "ampere fp8": (QWEN3, "A100", ["--kv-cache-dtype", "fp8"], FAST),
    "blackwell": (QWEN3, "B200", [], FAST),
    "speculation": (QWEN3, "H100", ["--speculative-config", NGRAM], FAST),
    "invariant": (QWEN3, "H100", [], FAST | {"VLLM_BATCH_INVARIANT": "1"}),
    "eager": (QWEN3, "H100", ["--enforce-eager"], FAST),
    "hybrid": (FAMILIES["Qwen3.5"], "H100", ["--enforce-eager", CACHING], FAST),
    "windows": (FAMILIES["Gemma 3, text only"], "H100", [], FAST),
    "mla": (FAMILIES["DeepSeek-V3, Kimi K2"], "H100", [], FAST),
    "alibi": (
        family("BloomForCausalLM", "bloom", 8, 8, 128, n_head=8, n_layer=2),
        "H100",
        [],
        FAST,
    ),
    **{name: (FAMILIES["GLM-4.7"], "H100", ["-q", name], {}) for name in ONLINE_BITS},
    "awq": (QWEN3 | {"quantization_config": AWQ}, "H100", [], {}),
    "offloading": (QWEN3, "H100", ["--kv-offloading-size=8", "--cpu-offload-gb=1"], {}),
    "small cache": (QWEN3, "H100", ["--kv-cache-memory-bytes=128M"], {}, caches()),
    "check fast": (None, "H100", [], FAST),
    "check timed": (None, "H100", {"window": 512}, FAST),
    "check timed in fp8": (None, "H100", {"cache_dtype": "fp8"}, FAST),
    "check timed on Triton": (None, "H100", {"backend": "TRITON_ATTN", "cache_dtype": "fp8"}, FAST),
    "check default": (None, "H100", [], {}),
    "check ampere": (None, "A100", [], FAST),
    "check blackwell": (None, "B200", [], FAST),
    "check invariant": (None, "H100", [], FAST | {"VLLM_BATCH_INVARIANT": "1"}),
}
for name in ("default", "experts", "hybrid", "mla"):  # Estimates are made for these.
    QUESTIONS[name] += (caches(),)
