"""The companion layer and its manager, which every device shares."""

from types import SimpleNamespace

import pytest
import torch

from vllm_kvslice import backends
from vllm_kvslice.backends import compact, recent

if backends.vllm_release() < recent.OLDEST_VLLM:
    pytest.skip("this vLLM is too old", allow_module_level=True)

from vllm.v1.attention import selector
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.kv_cache_interface import KVCacheGroup

from tests.backends.cuda.layers import attention, building
from tests.backends.cuda.test_compact import unregistered  # noqa: F401
from vllm_kvslice.backends.cuda.adapters.compact import BACKENDS
from vllm_kvslice.formats import INT4, INT8

TILE, BLOCK = INT4.tile_tokens, 16
LAYERS = [{}, {"per_layer_sliding_window": 20}, {}, {"kv_sharing_target_layer_name": "layers.2"}]


@pytest.fixture
def config(monkeypatch):
    compact.register()
    monkeypatch.setattr(selector, "get_attn_backend", lambda *args, **_: BACKENDS[args[2]])
    with building() as config:
        for index, options in enumerate(LAYERS):
            attention(BACKENDS[INT4.name], INT4.name, f"layers.{index}", **options)
        recent.add_companions(config)
        yield config


@pytest.fixture
def companion(config):
    config.cache_config.block_size = BLOCK
    return config.compilation_config.static_forward_context["layers.0.recent"]


@pytest.fixture
def manager(config, companion):
    group = KVCacheGroup.from_layers({"recent": companion.get_kv_cache_config(config)})
    pool = BlockPool(num_gpu_blocks=100, enable_caching=True, hash_block_size=TILE)
    options = {"enable_caching": True, "kv_cache_group_id": 1, "scheduler_block_size": TILE}
    return group.manager_cls(group, block_pool=pool, **options)


def test_only_full_attention_on_a_layers_own_cache_keeps_recent_tokens(config):
    *layers, companion = config.compilation_config.static_forward_context.values()
    assert [layer.impl.kv_cache_dtype for layer in layers] == [INT4.name, *[INT8.name] * 3]
    assert [layer.impl.recent for layer in layers] == [companion, None, None, None]


def test_no_token_is_written_to_the_null_block(config, companion):
    spec = companion.get_kv_cache_config(config).spec
    builder = companion.get_attn_backend().get_builder_cls()(spec, [], config, torch.device("cpu"))
    slots = torch.tensor([0, BLOCK - 1, BLOCK, 99, -1])
    builder.build(0, SimpleNamespace(slot_mapping=slots, block_table_tensor=None))
    assert slots.tolist() == [-1, -1, BLOCK, 99, -1]


def test_a_long_step_holds_only_its_end_and_a_decode_only_what_it_reads(manager):
    def held_after(start, end):
        manager.remove_skipped_blocks("0", start)
        manager.allocate_new_blocks("0", end, end)
        held = [i * BLOCK for i, x in enumerate(manager.req_to_blocks["0"]) if not x.is_null]
        return held[0], held[-1] + BLOCK

    assert held_after(0, 15 * TILE) == (15 * TILE - INT4.recent_tokens, 15 * TILE)
    assert held_after(15 * TILE, 15 * TILE + 1) == (14 * TILE, 15 * TILE + BLOCK)


def test_a_hit_holds_nothing_and_must_end_between_two_tiles(manager):
    manager.add_local_computed_blocks("0", [], 2 * TILE, 0)
    assert [block.is_null for block in manager.req_to_blocks["0"]] == [True] * (2 * TILE // BLOCK)
    for local, offloaded in [(TILE // 2, 0), (TILE, TILE // 2)]:
        with pytest.raises(RuntimeError, match="ends inside a tile"):
            manager.add_local_computed_blocks("1", [], local, offloaded)


def test_a_wholly_offloaded_prompt_holds_nothing_for_its_last_token(manager):
    manager.add_local_computed_blocks("0", [], TILE, 2 * TILE)
    manager.allocate_new_blocks("0", 3 * TILE, 3 * TILE)
    assert [block.is_null for block in manager.req_to_blocks["0"]] == [True] * (3 * TILE // BLOCK)
