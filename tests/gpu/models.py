"""Small random models with sharp attention, so that every cached key shows in the output."""

import json
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from unittest import mock

import torch
from safetensors.torch import save_file

from tests import recent_tokens
from tests.tiny_model import VOCABULARY, enlarge_key_channels
from vllm_kvslice.backends import recent
from vllm_kvslice.formats import COMPACT
from vllm_kvslice.ops import compact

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
    "huge keys": ("llama", {}),  # It computes just what "llama" does.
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
    "gemma4": (
        "gemma4_text",
        {
            "head_dim": 256,
            "global_head_dim": 512,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "layer_types": ["sliding_attention", "full_attention", "full_attention"],
            "sliding_window": 700,
            "hidden_size_per_layer_input": 0,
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
            "mtp_num_hidden_layers": 1,
        },
    ),
    "sinks": ("qwen3", {"head_dim": 64, "num_attention_heads": 16}),
    "window sinks": ("mistral", {"head_dim": 64, "num_attention_heads": 16, "sliding_window": 700}),
    "image": (
        "gemma3_text",
        {
            "head_dim": 256,
            "num_attention_heads": 16,
            "num_key_value_heads": 4,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
            "sliding_window": 700,
            "tie_word_embeddings": True,
            "is_mm_prefix_lm": True,
        },
    ),
}
IMAGE = 1, 5  # These tokens of every prompt, ends included, see each other as an image's do.
LORA_RANK, LORA_TARGETS = 8, ("q_proj", "k_proj", "v_proj")
SINKS = torch.arange(16) / 2 + 4


def attention(name, module, query, key, value, mask, scaling, sliding_window=None, **_):
    """What Transformers' models lack: sinks, and an image in a text model."""
    key, value = (x.repeat_interleave(module.num_key_value_groups, 1) for x in (key, value))
    position = torch.arange(key.shape[2], device=key.device)
    behind = position[:, None] - position
    is_seen = (behind >= 0) & (behind < (sliding_window or len(position)))
    if "image" in name:
        is_seen[IMAGE[0] : IMAGE[1] + 1, IMAGE[0] : IMAGE[1] + 1] = True
    scores = (query @ key.mT * scaling).masked_fill_(~is_seen, -torch.inf)
    total = scores.logsumexp(-1)
    if "sinks" in name:
        total = torch.logaddexp(total, SINKS.to(query.device)[:, None])
    return ((scores - total[..., None]).exp() @ value).transpose(1, 2), None


def caching_in(name):
    """Within it, Transformers' models read their keys and values from a compact format."""
    from transformers import Cache

    return mock.patch.object(Cache, "update", lambda _, *rows, **__: _stored(name, *rows[:2]))


def _stored(name, key, value):
    _, heads, tokens, size = key.shape
    cache = compact.zeros(name, -(-tokens // 16), 16, heads, size, device=key.device)
    slots = torch.arange(tokens, device=key.device)
    compact.write(COMPACT[name], key[0].transpose(0, 1), value[0].transpose(0, 1), cache, slots)
    return [each.transpose(0, 1)[None] for each in compact.read(COMPACT[name], cache, slots, size)]


@contextmanager
def reading_tiles(model, name, steps):
    """Within it, the model reads kvslice_int4 as a request with these steps did in a run."""
    from transformers import AttentionInterface

    hit, run_has_skipped = steps[0][1], "skipping" in name
    # Another request computed the hit, in steps of about this length.
    earlier = [(0, start, min(start + 1024, hit), not start) for start in range(0, hit, 1024)]
    edges = recent_tokens.boundaries(earlier + steps)

    def attend(module, query, key, value, mask, scaling, sliding_window=None, softcap=None, **_):
        is_skipped = run_has_skipped and module.layer_idx == 1
        if sliding_window and not is_skipped:
            key, value = _stored(recent.SUBSTITUTE.name, key, value)
        own = {} if sliding_window or is_skipped else edges
        sinks = SINKS.to(query.device) if "sinks" in name else None
        rows = query[0], key[0], value[0]
        out = recent_tokens.attention(*rows, scaling, own, softcap, sinks, sliding_window)
        return out.transpose(0, 1)[None], None

    AttentionInterface.register("tiles", attend)
    before, model.config._attn_implementation = model.config._attn_implementation, "tiles"
    yield
    model.config._attn_implementation = before


def lora_weights(model):
    """For each projection's name, its two low-rank factors."""
    generator = torch.Generator().manual_seed(0)

    def factor(*shape):
        return (torch.randn(shape, generator=generator) * 0.12).bfloat16().float()

    return {
        name: (factor(LORA_RANK, module.in_features), factor(module.out_features, LORA_RANK))
        for name, module in model.named_modules()
        if name.endswith(LORA_TARGETS)
    }


def with_lora(model):
    merged = deepcopy(model)
    for name, (a, b) in lora_weights(model).items():
        merged.get_submodule(name).weight.data += (b @ a).to(model.device)
    return merged


def save_lora(model, folder):
    folder.mkdir()
    weights = {
        f"base_model.model.{name}.lora_{letter}.weight": factor
        for name, factors in lora_weights(model).items()
        for letter, factor in zip("AB", factors, strict=True)
    }
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": LORA_RANK, "lora_alpha": LORA_RANK, "target_modules": LORA_TARGETS}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def save(name, folder):
    """Returns the model in float32, with weights that bfloat16 holds exactly."""
    from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

    family, changes = MODELS[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE | changes))
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith(("q_norm.weight", "k_norm.weight")):
            parameter.data.uniform_(1, 2)
            if name == "gemma4":  # Its logits have no other scale.
                parameter.data *= len(parameter) ** -0.25
            elif name == "qwen3.5":  # Its norms multiply by 1 + weight.
                parameter.data -= 1
        parameter.data = parameter.data.bfloat16().float()
    if name == "huge keys":
        enlarge_key_channels(model.model.layers[1].self_attn, [3, 67], 128)
    model.save_pretrained(folder)
    save_lora(model, folder / "lora")
    if "sinks" in name or "image" in name:
        AttentionInterface.register(name, partial(attention, name))
        model.config._attn_implementation = name
    elif name == "gemma":  # SDPA would drop the soft cap.
        model.config._attn_implementation = "eager"
    return model.eval()
