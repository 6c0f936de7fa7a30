import json

import pytest

from vllm_kvslice.backends.hpu import shapes
from vllm_kvslice.backends.hpu.memory import Heads
from vllm_kvslice.errors import UserError

pytestmark = pytest.mark.vllm
SIZES = {"num_attention_heads": 64, "num_key_value_heads": 8, "hidden_size": 8192}
LLAMA_70B = SIZES | {"model_type": "llama"}
FALCON = {"model_type": "falcon", "num_attention_heads": 71, "hidden_size": 4544}
GLM = {"model_type": "chatglm", "num_attention_heads": 32, "hidden_size": 4096}
GLM |= {"multi_query_attention": True, "multi_query_group_num": 2}
GEMMA = {"model_type": "gemma3_text", "num_attention_heads": 16, "num_key_value_heads": 8}
GEMMA |= {"hidden_size": 3840, "sliding_window": 1024}
WINDOWED = SIZES | {"sliding_window": 4096}


@pytest.mark.parametrize(
    ("config", "ranks", "layers"),
    [
        (LLAMA_70B, 4, (Heads(16, 2, 128), None, True)),
        (LLAMA_70B, 16, (Heads(4, 1, 128), None, True)),
        (FALCON | {"multi_query": True}, 1, (Heads(71, 1, 64), None, True)),
        (GLM, 1, (Heads(32, 2, 128), None, True)),
        ({"model_type": "gemma3", "text_config": GEMMA}, 1, (Heads(16, 8, 256), 1024, True)),
        (WINDOWED | {"model_type": "mistral"}, 8, (Heads(8, 1, 128), 4096, False)),
        (WINDOWED | {"model_type": "qwen2"}, 8, (Heads(8, 1, 128), None, True)),
        (SIZES | {"model_type": "deepseek_v3"}, 8, (Heads(8, 8, 192), None, True)),
    ],
)
def test_one_ranks_layers(tmp_path, config, ranks, layers):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "saved.txt").write_text(json.dumps(config), encoding="utf-8-sig")
    assert shapes.read(str(tmp_path), ranks) == layers
    assert shapes.read(f"{tmp_path}/saved.txt", ranks) == layers


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("{", "is not a model's config.json"),
        ("[]", "vLLM cannot read the config"),
        (json.dumps(SIZES), "model_type"),
        (json.dumps(LLAMA_70B | {"num_attention_heads": "3"}), "num_attention_heads"),
        (json.dumps(LLAMA_70B | {"num_key_value_heads": -8}), "no valid attention layer"),
        (json.dumps(LLAMA_70B), "3 does not divide the model's 64 heads"),
        (
            json.dumps(LLAMA_70B | {"num_attention_heads": 32 * 3, "hidden_size": 6144}),
            "8 KV heads",
        ),
        (None, "no such file or folder"),
    ],
)
def test_a_bad_config_is_named(tmp_path, text, words):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(UserError, match=words):
        shapes.read(str(tmp_path / "config.json"), 3)


def test_a_models_own_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "hf"))
    config = SIZES | {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(
        "from transformers import PretrainedConfig\n"
        "class Config(PretrainedConfig):\n    model_type, head_dim = 'own', 96\n"
    )
    with pytest.raises(UserError, match=r"trust.remote.code"):
        shapes.read(str(tmp_path), 1)
    assert shapes.read(str(tmp_path), 1, trust_remote_code=True).heads == Heads(64, 8, 96)
