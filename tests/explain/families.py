"""Configs with the attention of widely served models, and little else of them."""

import json

from vllm_kvslice import backends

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


def with_images(architecture, model_type, text, **vision):
    parts = {"text_config": text, "vision_config": vision}
    return {"architectures": [architecture], "model_type": model_type, "dtype": "bfloat16"} | parts


EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 1024}
MLA = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
MLA |= {"qk_nope_head_dim": 128, "v_head_dim": 128}
SPARSE_MLA = MLA | EXPERTS | {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64}
GEMMA_3 = family("Gemma3ForCausalLM", "gemma3_text", 32, 16, 128, sliding_window=1024, **WINDOWED)
GEMMA_4 = family("Gemma4ForCausalLM", "gemma4_text", 16, 8, 256, sliding_window=1024, **WINDOWED)
GEMMA_4 |= {"global_head_dim": 512, "num_global_key_value_heads": 2, "attention_k_eq_v": True}
GEMMA_4 |= {"hidden_size_per_layer_input": 0}
KIMI_K3 = family("KimiLinearForCausalLM", "kimi_linear", 96, 96, None, **MLA) | {
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "linear_attn_config": {
        "kda_layers": [1],
        "full_attn_layers": [2],
        "num_heads": 96,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -5.0,
        "use_full_rank_gate": True,
    },
}
DEEPSEEK_V4 = family("DeepseekV4ForCausalLM", "deepseek_v4", 64, 1, 512, **EXPERTS) | {
    **{"q_lora_rank": 1024, "o_lora_rank": 1024, "o_groups": 8, "qk_rope_head_dim": 64},
    **{"index_topk": 512, "index_head_dim": 128, "index_n_heads": 64, "sliding_window": 128},
    **{"compress_ratios": [0, 4], "compress_rope_theta": 160000, "rope_theta": 10000},
    **{"hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20, "num_hash_layers": 0},
    **{"rms_norm_eps": 1e-6, "hidden_act": "silu", "swiglu_limit": 10.0},
    **{"n_shared_experts": 1, "norm_topk_prob": True},
    "quantization_config": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "scale_fmt": "ue8m0",
        "weight_block_size": [128, 128],
    },
}

FAMILIES = {
    "Llama 3": family("LlamaForCausalLM", "llama", 32, 8, 128),
    "Qwen3": family("Qwen3ForCausalLM", "qwen3", 32, 8, 128),
    "Qwen3.5": with_images(
        "Qwen3_5ForConditionalGeneration",
        "qwen3_5",
        family("Qwen3_5ForCausalLM", "qwen3_5_text", 24, 4, 256, num_hidden_layers=4),
        depth=1,
    ),
    "GLM-4.7": family("Glm4MoeForCausalLM", "glm4_moe", 96, 8, 128, **EXPERTS),
    "MiniMax-M2": family("MiniMaxM2ForCausalLM", "minimax_m2", 48, 8, 128, rotary_dim=64)
    | {"num_local_experts": 8, "scoring_func": "sigmoid", "use_routing_bias": True},
    "Nemotron 3": family("NemotronHForCausalLM", "nemotron_h", 32, 2, 128)
    | {"hybrid_override_pattern": "M*"},
    "gpt-oss": family("GptOssForCausalLM", "gpt_oss", 64, 8, 64, sliding_window=128, **WINDOWED)
    | {"num_local_experts": 8},
    "Gemma 3, text only": GEMMA_3,
    "Gemma 3, with images": with_images(
        "Gemma3ForConditionalGeneration",
        "gemma3",
        GEMMA_3,
        num_hidden_layers=1,
        num_attention_heads=16,
    ),
    "Gemma 4, text only": GEMMA_4,
    "Gemma 4, with images": with_images(
        "Gemma4ForConditionalGeneration",
        "gemma4",
        GEMMA_4 | {"use_bidirectional_attention": "vision"},
        num_hidden_layers=1,
        default_output_length=280,
    ),
    "DeepSeek-V3, Kimi K2": family("DeepseekV3ForCausalLM", "deepseek_v3", 128, 128, 64, **EXPERTS),
    "DeepSeek-V3.2": family("DeepseekV32ForCausalLM", "deepseek_v32", 128, 128, 64, **SPARSE_MLA),
    "GLM-5.2": family("GlmMoeDsaForCausalLM", "glm_moe_dsa", 64, 64, 192, **SPARSE_MLA)
    | {"qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32},
    "DeepSeek-V4": DEEPSEEK_V4,
    "Kimi K3": with_images(
        "KimiK3ForConditionalGeneration", "kimi_k3", KIMI_K3, vt_num_hidden_layers=1
    ),
}
if backends.vllm_release() < backends.NEWEST_VLLM:
    # vLLM 0.26 lacks Kimi K3, serves DeepSeek-V4 only with an fp8 cache, and cannot read Gemma 4's
    # config as today's Transformers holds it.
    for name in ("Kimi K3", "DeepSeek-V4", "Gemma 4, text only", "Gemma 4, with images"):
        del FAMILIES[name]


def save(config, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
