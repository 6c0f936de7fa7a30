"""The rewrite on graphs that Dynamo traces from vLLM's real layers."""

import os
from unittest import mock

import pytest
import torch
from transformers.models.llama import modeling_llama as llama
from transformers.models.phi3 import modeling_phi3 as phi3
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import get_rope
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend, FlashAttentionImpl

from tests.backends.cuda.layers import HEADS, KV_HEADS, NAME, SIZE, attention, building
from vllm_kvslice import backends, settings
from vllm_kvslice.backends.cuda import fusion, private
from vllm_kvslice.backends.cuda.adapters import flash

pytestmark = pytest.mark.vllm
TOKENS = 9
SPLITS = ["vllm::unified_attention_with_output", "vllm::unified_kv_cache_update"]


@pytest.fixture(scope="module", autouse=True)
def vllms_ops_on_the_cpu():
    """vLLM registers them for its platform's device only."""
    from vllm.model_executor.layers.attention import attention as module

    private.trace_rope_as_one_op()
    library = torch.library.Library("vllm", "FRAGMENT")
    for name in ("unified_kv_cache_update", "unified_attention_with_output"):
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"vllm::{name}", "CPU"):
            library.impl(name, getattr(module, name), "CPU")
    yield
    library._destroy()


@pytest.fixture(autouse=True)
def fusion_is_on(monkeypatch):
    monkeypatch.setenv(settings.FUSE, "1")


class Block(torch.nn.Module):
    def __init__(self, norm="head", neox=True, rotary=1.0, after_rope=None, **options):
        super().__init__()
        widths = {"head": (SIZE, SIZE), "row": (HEADS * SIZE, KV_HEADS * SIZE), None: ()}[norm]
        self.norms = torch.nn.ModuleList(RMSNorm(width) for width in widths)
        for layer in self.norms:
            layer.weight.uniform_(0.5, 2)
        rope = {"rope_type": "default", "partial_rotary_factor": rotary}
        self.rope = get_rope(SIZE, max_position=50, is_neox_style=neox, rope_parameters=rope)
        self.after_rope, self.attn = after_rope, attention(**options)

    def forward(self, positions, qkv):
        q, k, v = qkv.split([HEADS * SIZE, KV_HEADS * SIZE, KV_HEADS * SIZE], dim=-1)
        if self.norms:
            q, k = (
                norm(x.view(*x.shape[:-1], -1, norm.hidden_size)).view(x.shape)
                for norm, x in zip(self.norms, (q, k), strict=True)
            )
        q, k = self.rope(positions, q, k)
        if self.after_rope:
            q, k = self.after_rope(q, k, qkv)
        return self.attn(q, k, v)


class TransformersBlock(torch.nn.Module):
    """How vLLM runs a model of Transformers', as it does Llama from 0.35."""

    def __init__(self, rotary=1.0, skew=False, **options):
        super().__init__()
        rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": rotary}
        config = phi3.Phi3Config(
            hidden_size=HEADS * SIZE, num_attention_heads=HEADS, rope_parameters=rope
        )
        self.angles, self.skew = phi3.Phi3RotaryEmbedding(config), skew
        self.rotate = (llama if rotary == 1 else phi3).apply_rotary_pos_emb
        self.attn = attention(**options)

    def forward(self, positions, qkv):
        rows = qkv[None].split([HEADS * SIZE, KV_HEADS * SIZE, KV_HEADS * SIZE], dim=-1)
        q, k, v = (x.view(*x.shape[:-1], -1, SIZE).transpose(1, 2) for x in rows)
        cos, sin = self.angles(qkv, positions[None])
        q, k = self.rotate(q, k, cos.cumsum(-1) if self.skew else cos, sin)
        return self.attn.forward(*(x.transpose(1, 2).reshape(len(qkv), -1) for x in (q, k, v)))


def run(rewrites, kind=Block, spare_positions=0, change=None, **options):
    """The query that attention receives, the cache, and the fused calls in the graph."""
    torch.manual_seed(0)
    torch.compiler.reset()
    fused = []

    def backend(module, _):
        if rewrites:
            assert fusion.rewrite(module, SPLITS)[-1] == "kvslice::rope_and_update"
        fused.extend(
            module.graph.find_nodes(
                op="call_function", target=torch.ops.kvslice.rope_and_update.default
            )
        )
        return module

    def attend(self, layer, query, *args, output, **kwargs):
        output.copy_(query)

    with (
        building() as config,
        mock.patch.object(FlashAttentionImpl, "forward", attend),
        mock.patch.object(flash.KVSliceFlashImpl, "forward", attend),
        mock.patch.object(FlashAttentionImpl, "do_kv_cache_update"),
    ):
        block = kind(**options)
        layer, fp8 = block.attn, options.get("cache_dtype") == "fp8"
        for scale, value in zip(private.scales(layer), (0.05, 0.03, 0.02), strict=True):
            scale.fill_(value)
        layer.kv_cache = torch.zeros(2, KV_HEADS, 16, 2 * SIZE, dtype=torch.uint8 if fp8 else None)
        if change:
            change(config, layer)
        spare = torch.full((spare_positions,), 10**6)
        positions = torch.cat([torch.randint(50, (TOKENS,)), spare])
        inputs = positions, torch.randn(TOKENS, (HEADS + 2 * KV_HEADS) * SIZE)
        for tensor in inputs:
            torch._dynamo.mark_dynamic(tensor, 0)
        with set_forward_context(None, config, slot_mapping={NAME: torch.randperm(32)[:TOKENS]}):
            query = torch.compile(block, backend=backend, fullgraph=True)(*inputs)
    cache = layer.kv_cache.view(torch.float8_e4m3fn) if fp8 else layer.kv_cache
    return query.float(), cache.float(), fused


@pytest.mark.parametrize(
    ("options", "takes_norm"),
    [
        ({}, True),
        ({"norm": None}, False),
        ({"norm": "row"}, False),
        ({"neox": False, "rotary": 0.5}, True),
        ({"cache_dtype": "fp8"}, True),
        ({"kind": TransformersBlock}, False),
        ({"kind": TransformersBlock, "rotary": 0.5, "cache_dtype": "fp8"}, False),
    ],
)
def test_a_fused_layer_computes_the_same(options, takes_norm):
    *stock, _ = run(False, **options)
    *ours, (fused,) = run(True, **options)
    assert (fused.args[5] is not None) == takes_norm
    for actual, expected in zip(ours, stock, strict=True):
        assert (actual - expected).norm() < (
            0.03 if "cache_dtype" in options else 0.01
        ) * expected.norm()


@pytest.mark.skipif(backends.vllm_release() == backends.OLDEST_VLLM, reason="its RoPE raises too")
def test_positions_past_the_query_are_ignored():
    *plain, _ = run(True)
    *ours, fused = run(True, spare_positions=7)
    assert fused and all(map(torch.equal, ours, plain))


@pytest.mark.parametrize(
    "change",
    [
        lambda config, layer: os.environ.update(VLLM_BATCH_INVARIANT="1"),
        lambda config, layer: setattr(config.parallel_config, "decode_context_parallel_size", 2),
        lambda config, layer: setattr(layer, "reads_its_key", True),
    ],
)
def test_fusion_asks_the_routing_table(change):
    with mock.patch.dict(os.environ):
        assert not run(True, change=change)[-1]


def overwrite_input(q, k, qkv):
    qkv.mul_(2)
    return q, k


def overwrite_query(q, k, qkv):
    q[:, 0] = 1
    return q, k


@pytest.mark.parametrize(
    "options",
    [
        {"after_rope": lambda q, k, qkv: (q * 2, k)},
        {"after_rope": lambda q, k, qkv: (q * 2, k), "cache_dtype": "fp8"},
        {"after_rope": lambda q, k, qkv: (q, k.flip(0))},
        {"after_rope": overwrite_input},
        {"after_rope": overwrite_query},
        {"rotary": 6 / SIZE},
        {"kind": TransformersBlock, "skew": True},
        {"backend": FlashAttentionBackend},
    ],
)
def test_any_other_layer_keeps_the_plain_write(options):
    *stock, _ = run(False, **options)
    *ours, fused = run(True, **options)
    assert not fused and all(map(torch.equal, ours, stock))
