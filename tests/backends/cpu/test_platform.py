"""When the CPU platform steps in, and what it refuses."""

import json
import sys
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from tests import tiny_model
from tests.processes import CPU, run_python
from vllm_kvslice import backends, settings
from vllm_kvslice.backends import recent

pytestmark = pytest.mark.vllm

NGRAM = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 2}
ARGUMENTS = {
    "quantised weights (fp8)": {"quantization": "fp8"},
    "mixture-of-experts": {"hf_overrides": {"num_local_experts": 4}},
    "--kv-cache-dtype fp8": {"kv_cache_dtype": "fp8"},
    "--attention-backend FLASH_ATTN": {"attention_backend": "FLASH_ATTN"},
    "custom ops (+rms_norm)": {"compilation_config": {"custom_ops": ["+rms_norm"]}},
    "LoRA": {"enable_lora": True},
    "speculative decoding": {"speculative_config": NGRAM},
    "KV offloading": {"kv_offloading_size": 1},
    "data parallelism": {"data_parallel_size": 2},
    "pooling models": {"runner": "pooling"},
}
# vLLM takes ten seconds to inspect each new architecture, so these are declared, not loaded.
MODEL_KINDS = {
    "latent attention": "use_mla",
    "state-space": "is_attention_free",
    "hybrid": "is_hybrid",
    "multimodal": "is_multimodal_model",
    "encoder-decoder": "is_encoder_decoder",
    "diffusion": "is_diffusion",
}
LAYERS = {
    "ALiBi": {"alibi_slopes": [0.5]},
    "soft-capped": {"logits_soft_cap": 50.0},
    "encoder_only attention": {"attn_type": "encoder_only"},
    "attention with chunk_lookback": {"chunk_lookback": 1},
}


COMPACT = ["a --block-size that 16 does not divide", "heads of size 96"]
INT4 = {
    "hybrid KV cache manager is off": {"disable_hybrid_kv_cache_manager": True},
    "--block-size that 64 divides": {"block_size": 32},
    "--prefix-match-unit that 64 divides": {"prefix_match_unit": 32},
}
HAS_COMPACT = backends.vllm_release() >= backends.COMPACT_VLLM


def _try_everything(folder):
    from vllm import EngineArgs
    from vllm.config import ModelConfig

    from vllm_kvslice.backends.cpu import attention, compact, limits

    def error(action, *args, **kwargs):
        try:
            action(*args, **kwargs)
        except ValueError as raised:
            return str(raised)
        return "accepted"

    def configure(**arguments):
        return EngineArgs(model=folder, **arguments).create_engine_config()

    errors = {name: error(configure, **arguments) for name, arguments in ARGUMENTS.items()}
    config = configure(attention_backend="CUSTOM")
    for name, attribute in MODEL_KINDS.items():
        with patch.object(ModelConfig, attribute, property(lambda _: True)):
            errors[name] = error(limits.check_engine, config)
    plain = {"alibi_slopes": None, "sliding_window": None, "kv_cache_dtype": "auto"}
    for name, options in LAYERS.items():
        errors[name] = error(attention.Impl, 1, 8, 1.0, 1, **plain | options)
    int8 = {"kv_cache_dtype": "kvslice_int8"}
    if HAS_COMPACT:
        errors["a --block-size that 16 does not divide"] = error(configure, **int8, block_size=24)
        errors["heads of size 96"] = error(compact.Impl, 1, 96, 1.0, 1, **plain | int8)
        spec = SimpleNamespace(dtype=torch.uint8, head_size=128, head_size_v=64)
        for cause, arguments in INT4.items():
            errors[cause] = error(configure, kv_cache_dtype="kvslice_int4", **arguments)
        with patch.object(backends, "vllm_release", lambda: (0, 35, 0)):
            errors["vLLM 0.36 or later"] = error(configure, kv_cache_dtype="kvslice_int4")
        errors["values of another size"] = error(
            compact.BACKENDS["kvslice_int8"].customize_spec, spec
        )
    else:
        errors["no hook"] = error(configure, **int8)
    cache = config.cache_config
    return {"errors": errors, "cache": [cache.block_size, cache.kv_cache_memory_bytes]}


@pytest.fixture(scope="module")
def tried(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    tiny_model.save(folder)
    output = run_python(["-m", "tests.backends.cpu.test_platform", folder], CPU)
    return json.loads(output.splitlines()[-1])


@pytest.mark.parametrize("name", [*ARGUMENTS, *MODEL_KINDS, *LAYERS, *COMPACT * HAS_COMPACT])
def test_refuses_by_name(tried, name):
    _, _, refused = tried["errors"][name].partition("The CPU platform (VLLM_KVSLICE_CPU=1) cannot")
    assert name in refused.split(" [type=")[0], tried["errors"][name]


@pytest.mark.skipif(not HAS_COMPACT, reason="this vLLM lacks the hook")
def test_a_compact_cache_refuses_values_of_another_size(tried):
    assert "does not support values of another size" in tried["errors"]["values of another size"]


@pytest.mark.skipif(backends.vllm_release() < recent.OLDEST_VLLM, reason="this vLLM is too old")
@pytest.mark.parametrize("cause", [*INT4, "vLLM 0.36 or later"])
def test_int4_refuses_an_engine_that_would_mishandle_its_recent_tokens(tried, cause):
    _, _, refused = tried["errors"][cause].partition("kvslice_int4 cannot be served because")
    assert cause in refused, tried["errors"][cause]


@pytest.mark.skipif(HAS_COMPACT, reason="this vLLM has the hook")
def test_a_vllm_without_the_hook_refuses_a_compact_cache(tried):
    assert "kvslice_int8" in tried["errors"]["no hook"]


def test_default_cache_is_modest(tried):
    assert tried["cache"] == [128, 2**28]


UNTOUCHED = """
import json, sys, torch
from vllm import envs, plugins
from vllm.v1.attention.backends.registry import AttentionBackendEnum
before = set(envs.environment_variables)
plugins.load_general_plugins()
from vllm.platforms import current_platform
print(json.dumps({
    "platform": type(current_platform).__module__,
    "selector": current_platform.get_attn_backend_cls.__module__,
    "overridden": [each.name for each in AttentionBackendEnum if each.is_overridden()],
    "new_variables": {
        name: read() for name, read in envs.environment_variables.items() if name not in before
    },
    "stand_ins": hasattr(torch.ops._C, "init_cpu_memory_env"),
    "ours": [name for name in sys.modules if name.startswith("vllm_kvslice.")],
}))
"""


def test_switched_off_it_leaves_vllm_untouched():
    environment = CPU | {"VLLM_KVSLICE_ENABLED": "0", "VLLM_BUCKETING_STRATEGY": "pad"}
    *log, last = run_python(["-c", UNTOUCHED], environment).splitlines()
    seen = json.loads(last)
    assert "vllm_kvslice.plugin" in seen["ours"]  # vLLM did load it
    assert not [name for name in seen["ours"] if ".backends." in name or ".ops" in name]
    assert seen["platform"].startswith("vllm.platforms.")
    assert seen["selector"].startswith("vllm.platforms.")
    assert not (seen["overridden"] or seen["stand_ins"])
    # The names that are set must pass --fail-on-environ-validation, but vLLM gets no value.
    assert seen["new_variables"] == dict.fromkeys(environment.keys() & settings.VARIABLES)
    assert not [line for line in log if "kvslice: " in line]


if __name__ == "__main__":
    print(json.dumps(_try_everything(sys.argv[1])))
