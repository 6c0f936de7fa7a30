"""A small random model whose output depends strongly on its context, and Transformers' verdict."""

import torch

VOCABULARY = 512


def save(folder, head_size=32, layer_types=("full_attention", "sliding_attention")):
    """A Llama with grouped queries, one layer of full attention and one with a window."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import MinistralConfig, MinistralForCausalLM, PreTrainedTokenizerFast

    config = MinistralConfig(
        vocab_size=VOCABULARY,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=head_size,
        max_position_embeddings=8192,
        initializer_range=0.25,  # sharp attention, so that each key matters
        tie_word_embeddings=False,
        sliding_window=700,
        layer_types=list(layer_types),
        eos_token_id=0,
    )
    torch.manual_seed(0)
    model = MinistralForCausalLM(config).eval()
    model.save_pretrained(folder)
    # vLLM's Llama reads `layer_types`; in Transformers that takes Ministral's class.
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)

    words = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += [f"<{number}>" for number in range(len(words), VOCABULARY)]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    return model


def enlarge_key_channels(attention, channels, factor):
    """Grow these rows of the keys' projection, and shrink the queries' so that no score changes.

    RoPE mixes each channel with the one half a head away, so name both.
    """
    size, group = attention.head_dim, attention.num_key_value_groups
    factors = torch.ones(attention.k_proj.out_features)
    factors[channels] = factor
    attention.k_proj.weight.data *= factors[:, None]
    attention.q_proj.weight.data /= factors.view(-1, size).repeat_interleave(group, 0).view(-1, 1)


def random_prompt(length, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, VOCABULARY, (length,), generator=generator).tolist()


def round_attention(model, rounding):
    """From now on, each layer attends with `rounding(layer, q, k, v)`, each [1, H, T, D]."""
    from transformers import AttentionInterface

    def attention(module, q, k, v, mask, scaling, sliding_window=None, **options):
        length = q.shape[2]
        seen = torch.ones(length, length).tril().triu(1 - (sliding_window or length)).bool()
        out = torch.nn.functional.scaled_dot_product_attention(
            *rounding(module.layer_idx, q, k, v), seen, scale=scaling, enable_gqa=True
        )
        return out.transpose(1, 2), None

    AttentionInterface.register("rounded", attention)
    model.config._attn_implementation = "rounded"


def next_token_logprobs(model, tokens):
    """Row i is Transformers' distribution for the token after tokens[i]."""
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].log_softmax(-1)


def assert_agrees(model, prompt, tokens, logprobs, prompt_logprobs=None):
    """`tokens` are Transformers' greedy continuation, and all logprobs are within 1e-3 of its."""
    every = prompt + tokens
    rows = next_token_logprobs(model, every[:-1])
    expected = rows[torch.arange(len(rows)), every[1:]]
    start = len(prompt) - 1
    assert tokens == rows[start:].argmax(-1).tolist()
    torch.testing.assert_close(torch.tensor(logprobs), expected[start:], rtol=0, atol=1e-3)
    if prompt_logprobs is not None:
        actual = torch.tensor(prompt_logprobs)
        torch.testing.assert_close(actual, expected[:start], rtol=0, atol=1e-3)
