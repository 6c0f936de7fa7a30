"""A minimal model of the vllm-gaudi classes that the plugin subclasses and wraps.

It keeps vllm-gaudi's names and calling conventions, and computes only plain causal attention. It
refuses a window, sinks and a cap, so any that a test sees applied was applied by the plugin.
`make test-gaudi` runs the real classes. The plugin changes these classes, so `conftest.gaudi`
loads a fresh copy of this module for each test.
"""

from types import SimpleNamespace as Namespace

import torch

from tests.habana_standin import bridge, modules, ops

BLOCK_SIZE = 128
BACKEND = "vllm_gaudi.v1.attention.backends.hpu_attn.HPUAttentionBackendV1"
MLA_BACKEND = "vllm_gaudi.attention.backends.hpu_attn.HPUMLAAttentionBackend"

config = Namespace(
    bridge_mode="eager",
    prompt_attn_impl="fsdpa_impl",
    fp32_softmax=False,
    use_contiguous_pa=False,
    enable_fsdpa_slicing=True,
)
vllm_config = Namespace(
    model_config=Namespace(
        max_model_len=4096, get_sliding_window=lambda: None, hf_text_config=None
    ),
    scheduler_config=Namespace(max_num_batched_tokens=1024),
    compilation_config=Namespace(static_forward_context={}),
)


class Platform:
    @classmethod
    def get_attn_backend_cls(cls, answer=BACKEND):
        return answer


class Metadata(Namespace):
    attn_bias = block_list = window_attn_bias = window_block_list = None

    @classmethod
    def make_prefill_metadata(cls, **fields):
        return cls(is_prompt=True, **fields)

    @classmethod
    def make_decode_metadata(cls, **fields):
        return cls(is_prompt=False, **fields)

    def num_blocks(self):
        return 0 if self.block_list is None else len(self.block_list)


def replaced(metadata, _type_name=None, **fields):
    return Metadata(**vars(metadata) | fields)


def additive(is_visible, dtype):
    return torch.where(is_visible, 0.0, -torch.inf).to(dtype)


class Processor:
    def __init__(self, vllm_config=None):
        pass

    def process_metadata(self, step, batch, query_len, device, dtype):
        if not step.is_prompt:
            return self._set_block_mapping(step, batch, device, dtype)
        if step.attn_bias is not None or step.block_list is None:
            return step
        context_len = step.num_blocks() // batch * BLOCK_SIZE
        keys = torch.arange(-context_len, query_len)  # counted from the first query
        is_real = (keys >= 0) | (keys + context_len < step.context_lens_tensor.view(-1, 1, 1, 1))
        is_visible = is_real & (keys <= torch.arange(query_len)[:, None])
        return replaced(step, attn_bias=additive(is_visible, dtype))

    def _set_block_mapping(self, step, batch, device, dtype):
        mapping = step.block_groups[:, None] == torch.arange(batch)
        mask = additive(torch.arange(BLOCK_SIZE) < step.block_usage[:, None], dtype)
        return replaced(step, block_mapping=mapping.to(dtype), attn_bias=mask)

    def _set_attn_bias_for_sliding_window(self, metadata):
        return "a full mask"


class Cache:
    """Under contiguous paged attention it reads the front of the cache, unless told otherwise."""

    def __init__(self, is_v_cache=False):
        self.by_id = False

    def fetch(self, cache, blocks):
        paged = cache.unflatten(0, (-1, BLOCK_SIZE))
        return paged[blocks] if self.by_id or not config.use_contiguous_pa else paged[: len(blocks)]


def set_fetch_by_id(cache, by_id):
    cache.by_id = by_id


def prefill(op, query, key, value, step, scale, sinks=None):
    """Call the FusedSDPA module on [B, S, H, D] tensors, with every argument by position."""
    tensors = (x.transpose(1, 2) for x in (query, key, value))
    options = 0.0, True, scale, "fast", True, step.seq_lens_tensor, "right"
    extra = () if sinks is None else (None, sinks)
    return op(*tensors, step.attn_bias, *options, *extra).transpose(1, 2)


def decode(product, query, keys, values, step):
    """Attend with a scaled query [B, H, D] over the step's N blocks [N, block size, Hkv, D]."""
    mapping = step.block_mapping.float()
    query = query[step.block_groups].unflatten(1, (keys.shape[2], -1)).unsqueeze(3)
    scores = product(query, keys.permute(0, 2, 3, 1).unsqueeze(2))  # [N, Hkv, G, 1, block size]
    weights = (scores.squeeze(3).float() + step.attn_bias[:, None, None]).exp()
    total = torch.einsum("nb,nkgs,nskd->bkgd", mapping, weights, values.float())
    return total / torch.einsum("nb,nkgs->bkg", mapping, weights).unsqueeze(3)


class AttentionImpl(torch.nn.Module):
    alibi_slopes, is_chunked_attention = None, False

    def __init__(
        self, num_heads, head_size, scale, num_kv_heads, sliding_window=None, logits_soft_cap=None,
        attn_type="decoder", sinks=None,
    ):  # fmt: skip
        super().__init__()
        ops.require(sliding_window is logits_soft_cap is sinks is None, "only plain attention")
        ops.require(not config.enable_fsdpa_slicing, "vllm-gaudi's own slicer is still on")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.attn_type = scale, attn_type
        self.use_contiguous_pa = config.use_contiguous_pa
        self.matmul_qk, self.k_cache, self.v_cache = torch.matmul, Cache(), Cache()
        self.fused_scaled_dot_product_attention = modules.ModuleFusedSDPA()

    def common_attention_args(self):
        return {"fsdpa_op": self.fused_scaled_dot_product_attention, "matmul_qk_op": self.matmul_qk}

    def forward(self, layer, query, key, value, kv_cache, step, output=None):
        """The query, key and value are [B, S, heads x head size]."""
        query, *new = (x.unflatten(2, (-1, self.head_size)) for x in (query, key, value))
        readers = self.k_cache, self.v_cache
        for reader in readers:
            set_fetch_by_id(reader, step.is_prompt)
        arguments, cached = self.common_attention_args(), []
        for reader, tokens, cache in zip(readers, new, kv_cache or (), strict=False):
            cache[step.slot_mapping] = tokens
            if step.block_list is not None:
                cached.append(reader.fetch(cache, step.block_list))
        if not step.is_prompt:
            ops.require(arguments["sinks"] is None, "a decode would count a sink for each block")
            out = decode(arguments["matmul_qk_op"], query[:, 0] * self.scale, *cached, step)
            return out.reshape(len(query), 1, -1).to(query.dtype)
        for i, blocks in enumerate(cached):
            new[i] = torch.cat([blocks.view(len(query), -1, *blocks.shape[2:]), new[i]], dim=1)
        out = prefill(arguments["fsdpa_op"], query, *new, step, self.scale, arguments["sinks"])
        return out.flatten(2)


class MLAImpl(torch.nn.Module):
    num_heads, kv_lora_rank, v_head_dim = 2, 24, 16
    qk_nope_head_dim, qk_rope_head_dim, qk_head_dim = 16, 16, 32

    def __init__(self, scale, kv_b_proj):
        super().__init__()
        ops.require(not config.enable_fsdpa_slicing, "vllm-gaudi's own slicer is still on")
        self.scale, self.kv_b_proj = scale, kv_b_proj
        self.fused_scaled_dot_product_attention = modules.ModuleFusedSDPA()

    def expand(self, latent):
        """Return the keys and values [tokens, H, D] for a latent [tokens, rank + rotary size]."""
        compressed, rotary = latent.split([self.kv_lora_rank, self.qk_rope_head_dim], dim=1)
        projected = self.kv_b_proj(compressed)[0].unflatten(1, (self.num_heads, -1))
        key, value = projected.split([self.qk_nope_head_dim, self.v_head_dim], dim=2)
        return torch.cat([key, rotary[:, None].expand(-1, self.num_heads, -1)], dim=2), value

    def forward_mha(self, query, latent, cache, step):
        if step.block_list is not None:
            latent = torch.cat([Cache().fetch(cache, step.block_list).flatten(0, 1), latent])
        key, value = MLAImpl.expand(self, latent)
        value = torch.nn.functional.pad(value, (0, self.qk_head_dim - self.v_head_dim))
        batched = (x.unflatten(0, (len(step.seq_lens_tensor), -1)) for x in (query, key, value))
        out = prefill(self.fused_scaled_dot_product_attention, *batched, step, self.scale)
        return out[..., : self.v_head_dim].flatten(0, 1).flatten(1)


def padded(values, size, fill):
    return torch.tensor([*values, *[fill] * (size - len(values))])


class Runner:
    """A step holds one request. Block 0 is the padding block."""

    enable_bucketing, device, speculative_config = True, torch.device("cpu"), None
    use_merged_prefill = is_pooling_model = model_has_chunked_attention = False
    block_size = attn_block_size = BLOCK_SIZE
    _PAD_BLOCK_ID, decode_bucket = 0, 16
    get_habana_paged_attn_buffers = None

    def __init__(self, buckets):
        self.bucketing_manager = Namespace(prompt_buckets=buckets)
        self.vllm_config, self.model_config = vllm_config, vllm_config.model_config
        self.max_model_len = self.model_config.max_model_len
        self.use_contiguous_pa = config.use_contiguous_pa

    def warmup_model(self):
        """Return the metadata of the largest bucket."""
        _, query_len, blocks = self.bucketing_manager.prompt_buckets[-1]
        return self.prefill_step(blocks * BLOCK_SIZE, query_len)

    def prefill_step(self, context_len, query_len, table=range(2048), request="a", **fields):
        contents = Namespace(req_ids=[request], context_lens=[context_len], table=table)
        contents.token_ids, contents.fields = [[7] * query_len], fields
        return self._form_prefill_batch(contents).attn_metadata[0]

    def decode_step(self, position, table):
        return self._create_decode_input_data(
            1, [1], [position], torch.tensor([table])
        ).attn_metadata

    def _form_prefill_batch(self, contents):
        (start,), count, table = contents.context_lens, len(contents.token_ids[0]), contents.table
        used = table[: -(-start // BLOCK_SIZE)]
        buckets = self.bucketing_manager.prompt_buckets
        _, query_len, blocks = next(b for b in buckets if b[1] >= count and b[2] >= len(used))
        step = Metadata.make_prefill_metadata(
            block_size=BLOCK_SIZE,
            block_list=padded(used, blocks, 0) if blocks else None,
            slot_mapping=padded(slots(table, range(start, start + count)), query_len, 0)[None],
            context_lens_tensor=torch.tensor([start]),
            seq_lens_tensor=torch.tensor([count]),
            **contents.fields,
        )
        return Namespace(attn_metadata=[step])

    def _create_decode_input_data(self, count, scheduled, starts, tables):
        (position,), (table,) = starts, tables.tolist()
        blocks, groups, usage = (padded([], self.decode_bucket, fill) for fill in (0, -1, 1))
        for i, block in enumerate(table[: position // BLOCK_SIZE + 1]):
            entry = block if self.use_contiguous_pa else i
            blocks[entry], groups[entry] = block, 0
            usage[entry] = min(position + 1 - i * BLOCK_SIZE, BLOCK_SIZE)
        step = Metadata.make_decode_metadata(
            block_size=BLOCK_SIZE,
            block_list=blocks,
            block_groups=groups,
            block_usage=usage,
            slot_mapping=torch.tensor([slots(table, [position])]),
        )
        return Namespace(attn_metadata=step)

    def _resolve_all_blocks(self, tables):
        return tables


def slots(table, positions):
    return [table[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for at in positions]


# The two vLLM modules are replaced too, which saves the ten seconds that importing vLLM takes.
MODULES = {
    "vllm.config": {"get_current_vllm_config": lambda: vllm_config},
    "vllm.v1.attention.backend": {"AttentionType": Namespace(DECODER="decoder")},
    "vllm_gaudi.platform": {"HpuPlatform": Platform},
    "vllm_gaudi.extension.runtime": {"get_config": lambda: config},
    "vllm_gaudi.extension": {
        "kernels": Namespace(fsdpa=lambda: bridge.FusedSDPA),
        "utils": Namespace(
            ModuleFusedSDPA=lambda kernel: modules.ModuleFusedSDPA(),
            Matmul=lambda: torch.matmul,
            Softmax=lambda: torch.softmax,
            VLLMKVCache=Cache,
        ),
    },
    "vllm_gaudi.attention.backends": {
        "hpu_attn": Namespace(
            HPUAttentionImpl=AttentionImpl,
            HPUMLAImpl=MLAImpl,
            HPUMLAAttentionBackend=object,
            _set_fetch_by_id=set_fetch_by_id,
        )
    },
    "vllm_gaudi.v1.attention.backends": {"hpu_attn": Namespace(HPUAttentionBackendV1=object)},
    "vllm_gaudi.v1.worker.hpu_model_runner": {
        "HPUModelRunner": Runner,
        "HPUAttentionMetadataProcessor": Processor,
        "HPUAttentionMetadataV1": Metadata,
        "custom_tuple_replace": replaced,
        "trim_attn_metadata": replaced,
    },
}
