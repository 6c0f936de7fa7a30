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
}


def save(name, folder):
    """Returns the model in float32, with weights that bfloat16 holds exactly."""
    from transformers import AutoConfig, AutoModelForCausalLM

    family, changes = MODELS[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE | changes))
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith(("q_norm.weight", "k_norm.weight")):
            parameter.data.uniform_(1, 2)
        parameter.data = parameter.data.bfloat16().float()
    model.save_pretrained(folder)
    return model.eval()
