"""Configs with the attention of widely served models, and little else of them."""

import json

SMALL = {
    "hidden_size": 1024,
    "intermediate_size": 1024,
    "vocab_size": 1024,
    "num_hidden_layers": 2,
    "max_position_embeddings": 32768,
    "dtype": "bfloat16",
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"]}


def family(architecture, model_type, heads, kv_heads, size, **more):
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": size}
    return {"architectures": [architecture], "model_type": model_type} | SMALL | shape | more


FAMILIES = {
    "Llama 3": family("LlamaForCausalLM", "llama", 32, 8, 128),
    "Qwen3": family("Qwen3ForCausalLM", "qwen3", 32, 8, 128),
    "Qwen3-235B": family("Qwen3MoeForCausalLM", "qwen3_moe", 64, 4, 128, num_experts=8),
    "GLM-4.5": family("Glm4MoeForCausalLM", "glm4_moe", 96, 8, 128, n_routed_experts=8),
    "Qwen3.5": {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": family(
            "Qwen3_5ForCausalLM", "qwen3_5_text", 16, 4, 256, num_hidden_layers=4
        ),
        "vision_config": {"depth": 1},
    },
    "Gemma 3, text only": family(
        "Gemma3ForCausalLM", "gemma3_text", 32, 16, 128, sliding_window=1024, **WINDOWED
    ),
    "gpt-oss": family(
        "GptOssForCausalLM",
        "gpt_oss",
        64,
        8,
        64,
        sliding_window=128,
        num_local_experts=8,
        **WINDOWED,
    ),
    "DeepSeek-V3": family("DeepseekV3ForCausalLM", "deepseek_v3", 128, 128, 64, n_routed_experts=8),
}


def save(config, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
