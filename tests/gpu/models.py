"""Small random models with sharp attention, so that every cached key shows in the output."""

import torch

from tests.tiny_model import VOCABULARY

SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 320,
    "intermediate_size": 512,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "initializer_range": 0.08,
    "tie_word_embeddings": False,
}
MODELS = {
    "llama": ("llama", {}),
    "qwen3": ("qwen3", {}),
    "window": ("mistral", {"sliding_window": 700}),
    "40 heads": ("qwen3", {"num_attention_heads": 40, "num_key_value_heads": 40}),
    "gemma": (
        "gemma2",
        {
            "head_dim": 256,
            "num_hidden_layers": 4,
            "sliding_window": 700,
            "attn_logit_softcapping": 5.0,
            "tie_word_embeddings": True,
        },
    ),
    "glm": (
        "glm4",
        {"num_attention_heads": 24, "hidden_size": 384, "pad_token_id": 0, "eos_token_id": 1},
    ),
    "qwen3.5": (
        "qwen3_5_text",
        {
            "head_dim": 256,
            "num_hidden_layers": 4,
            "layer_types": ["linear_attention", "full_attention"] * 2,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
    ),
    "sinks": ("qwen3", {"head_dim": 64, "num_attention_heads": 16}),
}
SINKS = torch.arange(16) / 2 + 4


def attention_with_sinks(module, query, key, value, mask, scaling, **_):
    key, value = (x.repeat_interleave(module.num_key_value_groups, 1) for x in (key, value))
    scores = query @ key.mT * scaling
    scores += torch.full_like(scores[0, 0], -torch.inf).triu(1)
    total = torch.logaddexp(scores.logsumexp(-1), SINKS.to(query.device)[:, None])
    return ((scores - total[..., None]).exp() @ value).transpose(1, 2), None


def save(name, folder):
    """Returns the model in float32, with weights that bfloat16 holds exactly."""
    from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

    family, changes = MODELS[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE | changes))
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith(("q_norm.weight", "k_norm.weight")):
            parameter.data.uniform_(1, 2)
        parameter.data = parameter.data.bfloat16().float()
    model.save_pretrained(folder)
    AttentionInterface.register("sinks", attention_with_sinks)
    if kind := {"sinks": "sinks", "gemma": "eager"}.get(name):  # SDPA would drop the soft cap.
        model.config._attn_implementation = kind
    return model.eval()
