"""kvslice_int4 through vLLM's block manager and our builders, with the references as kernels."""

import random
from collections import Counter
from itertools import accumulate
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from vllm_kvslice import backends
from vllm_kvslice.backends import recent

if backends.vllm_release() < recent.OLDEST_VLLM:
    pytest.skip("this vLLM is too old", allow_module_level=True)

from vllm import SamplingParams
from vllm.compilation.backends import split_graph
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.utils.hashing import sha256
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.single_type_kv_cache_manager import (
    CrossAttentionManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, MambaSpec
from vllm.v1.request import Request

from tests import recent_tokens
from tests.backends.cuda.layers import HEADS, KV_HEADS, NAME, SIZE, building
from tests.backends.cuda.steps import batch, build, engine, setting, speculating
from tests.backends.cuda.test_compact import LARGE_STEPS, unregistered  # noqa: F401
from tests.backends.cuda.test_fusion import SPLITS, Block, vllms_ops_on_the_cpu  # noqa: F401
from vllm_kvslice.backends import compact
from vllm_kvslice.backends.cuda import facts, fusion, paging, router
from vllm_kvslice.backends.cuda.adapters.compact import BACKENDS, KVSliceCompactImpl, choose
from vllm_kvslice.backends.cuda.support import slicing
from vllm_kvslice.backends.recent.pages import fit_windows
from vllm_kvslice.formats import INT4
from vllm_kvslice.ops import int4

pytestmark = pytest.mark.usefixtures("published")
TILE, BLOCKS, LONGEST, DRAFTS = INT4.tile_tokens, 200, 1024, 5
PAGE = KV_HEADS * TILE * INT4.token_bytes(SIZE)
ROWS = torch.randn(2, LONGEST, 2, KV_HEADS, SIZE, generator=torch.manual_seed(0)).bfloat16()


def keys_and_values(tokens):
    """A token is 0 or 1, and with its position it decides its key and value."""
    return ROWS[torch.tensor(tokens), torch.arange(len(tokens))].unbind(1)


def serving(change=LARGE_STEPS):
    def configure(config, layer):
        config.cache_config.block_size = TILE
        change(config, layer)
        recent.add_companions(config)

    compact.register()
    layers = [{"cache_dtype": INT4.name}] * 2
    return engine(*layers, backend=BACKENDS[INT4.name], change=configure, environ={})


class Worker:
    """As in vLLM, both caches share one pool, and a table keeps the ids of freed blocks."""

    def __init__(self, running):
        self.running, self.tables, self.paths, config = running, {}, Counter(), running.config
        first, self.pools = running.layers[0], []
        spec = first.attn_backend.customize_spec(first.get_kv_cache_config(config).spec)
        layers = {"tiles": FullAttentionManager.layer_config(spec)}
        layers = fit_windows(layers | {"recent": first.impl.recent.get_kv_cache_config(config)})
        groups = [KVCacheGroup.from_layers({name: layer}) for name, layer in layers.items()]
        self.manager = KVCacheManager(KVCacheConfig(BLOCKS, [], groups), LONGEST, TILE, TILE)
        self.sizes = [group.block_size for group in groups]
        builder = first.impl.recent.get_attn_backend().get_builder_cls()
        self.builder = builder(layers["recent"].spec, [], config, torch.device("cpu"))
        for layer in running.layers:
            self.pools.append(pool := torch.full((BLOCKS, PAGE), 255, dtype=torch.uint8))  # NaN
            layer.kv_cache = pool.view(BLOCKS, KV_HEADS, TILE, -1)
            shape = KV_HEADS, self.sizes[1], 2 * SIZE
            elements = pool.view(torch.bfloat16)[:, : torch.Size(shape).numel()]
            layer.impl.recent.kv_cache = elements.unflatten(1, shape)

    def admit(self, name, prompt, is_offloaded=False):
        kv_cache_utils.init_none_hash(sha256)
        hasher = kv_cache_utils.get_request_block_hasher(TILE, sha256)
        request = Request(name, prompt, SamplingParams(max_tokens=99), None, block_hasher=hasher)
        blocks, hit, _ = self.manager.get_computed_blocks(request)
        loaded = len(prompt) // TILE * TILE - hit if is_offloaded else 0
        if hit + loaded:
            self.manager.allocate_slots(
                request, 0, hit, blocks, num_external_computed_tokens=loaded
            )
        if loaded:
            positions = torch.arange(hit, hit + loaded)
            table = torch.tensor(self.manager.get_block_ids(name)[0])
            slots, rows = (
                table[positions // TILE] * TILE + positions % TILE,
                keys_and_values(prompt),
            )
            for layer in self.running.layers:
                int4.write(
                    *(x[positions] for x in rows), layer.kv_cache.transpose(1, 2), slots, hit
                )
        request.num_computed_tokens = min(hit + loaded, len(prompt) - 1)
        request.hit, self.tables[name] = hit + loaded, ([], [])
        return request

    def schedule(self, request, tokens, drafts=()):
        start = request.num_computed_tokens
        assert self.manager.allocate_slots(request, tokens + len(drafts)) is not None
        name = request.request_id
        for table, ids in zip(self.tables[name], self.manager.get_block_ids(name), strict=True):
            table += ids[len(table) :]
        request.num_computed_tokens += tokens
        seen = [*request.all_token_ids[: start + tokens], *drafts]
        return SimpleNamespace(name=name, start=start, tokens=seen, hit=request.hit)

    def batch(self, rows, group):
        size, queries = self.sizes[group], [len(x.tokens) - x.start for x in rows]
        table = torch.zeros(len(rows) + 1, LONGEST // size, dtype=torch.int32)
        slots = []
        for entries, row in zip(table, rows, strict=False):
            ids = self.tables[row.name][group]
            entries[: len(ids)] = torch.tensor(ids)
            slots += [ids[i // size] * size + i % size for i in range(row.start, len(row.tokens))]
        lengths = [len(row.tokens) for row in rows]
        more = {"block_table_tensor": table, "slot_mapping": torch.tensor([*slots, -1, -1])}
        return batch([*queries, 0], [*lengths, 0], **more)  # It is padded as for a CUDA graph.

    def run(self, rows):
        """Run a step, whose decodes come first as in vLLM, and check each layer's result."""
        rows = sorted(rows, key=lambda row: len(row.tokens) - row.start > 8)
        tiles, held = (self.batch(rows, group) for group in range(2))
        metadata, paths = build(self.running, tiles)
        self.paths.update(paths)
        own = ([x[row.start :] for x in keys_and_values(row.tokens)] for row in rows)
        key, value = (torch.cat([*x, ROWS[0, :2, 0]]) for x in zip(*own, strict=True))
        query = torch.randn(len(key), HEADS, SIZE)
        starts = [0, *accumulate(len(row.tokens) - row.start for row in rows)]
        names = [layer.impl.recent.layer_name for layer in self.running.layers]
        slots = dict.fromkeys(names, held.slot_mapping)
        by_name, outputs = dict.fromkeys(names, self.builder.build(0, held)), []
        with set_forward_context(by_name, self.running.config, slot_mapping=slots):
            for layer in self.running.layers:
                layer.impl.do_kv_cache_update(layer, key, value, layer.kv_cache, tiles.slot_mapping)
                outputs.append(out := torch.zeros_like(query))
                layer.impl.forward(layer, query, key, value, layer.kv_cache, metadata, out)
        assert torch.equal(*outputs)
        for row, first, stop in zip(rows, starts, starts[1:], strict=False):
            assert min(self.errors(row, query[first:stop], outputs[0][first:stop])) < 0.01
        assert all((pool[0] == 255).all() for pool in self.pools)  # The null block is untouched.

    def errors(self, row, query, out):
        queries = torch.cat([query.new_zeros(row.start, HEADS, SIZE), query]).float()
        tensors = [x.transpose(0, 1).float() for x in (queries, *keys_and_values(row.tokens))]
        steps = [(0, row.hit, row.hit, True), (1, row.start, len(row.tokens), False)]
        edges = recent_tokens.boundaries(steps)
        # After a hit on the whole prompt, its last token has both codes and a row in the step.
        for each in (edges, {at: (min(edge), edge[1]) for at, edge in edges.items()}):
            expected = recent_tokens.attention(*tensors, SIZE**-0.5, each)[:, row.start :]
            expected = expected.transpose(0, 1).flatten(1)
            errors = (out.flatten(1) - expected).norm(dim=1) / expected.norm(dim=1)
            yield errors.nan_to_num(torch.inf).max()


def bits(generator, count):
    return generator.choices((0, 1), k=count)


@pytest.mark.parametrize("seed", range(6))
def test_any_traffic_reads_each_key_from_the_right_cache(seed, monkeypatch):
    """It has long and short chunks, hits in the same step, offloading, and rejected drafts."""
    rng, live, prompts = random.Random(seed), [], [[]]
    monkeypatch.setattr(router, "_MIN_MIXED_BYTES", (1, 2**30)[seed % 2])
    monkeypatch.setattr(slicing, "_COMPACT_WORKSPACE_BYTES", 2**29 if seed < 2 else 1)
    monkeypatch.setattr(facts, "_has_wide_items", lambda: seed >= 4)
    with serving(setting("config.scheduler_config.max_num_batched_tokens", 250)) as running:
        worker = Worker(running)
        for number in range(20):
            rows = []
            for request in live:
                waiting = request.num_tokens - request.num_computed_tokens
                drafts = bits(rng, rng.randint(0, DRAFTS)) if waiting == 1 else ()
                rows.append(
                    worker.schedule(request, min(waiting, rng.choice((9, 90, 250))), drafts)
                )
            while len(live) < 4 and number % 4 == 0:
                shared = rng.choice(prompts[-2:])[: rng.randint(0, 500)]
                prompt = shared + bits(rng, rng.randint(1, 200))
                # The prompt may end with a tile, or just before the decodes finish one.
                prompt += bits(rng, rng.choice((0, -len(prompt) % TILE, (-6 - len(prompt)) % TILE)))
                prompts.append(prompt)
                live.append(request := worker.admit(str(len(prompts)), prompt, rng.random() < 0.3))
                waiting = len(prompt) - request.num_computed_tokens
                rows.append(worker.schedule(request, min(waiting, rng.choice((40, 250)))))
            worker.run(rows)
            for request, row in zip(live, rows, strict=True):
                if request.num_computed_tokens == request.num_tokens:
                    drafts = row.tokens[request.num_tokens :]
                    accepted = drafts[: rng.randint(0, len(drafts))]
                    request.num_computed_tokens += len(accepted)
                    request.append_output_token_ids(accepted + bits(rng, 1))
            if number % 4 == 3:
                for _ in range(2):
                    worker.manager.free(live.pop(rng.randrange(len(live))))
    assert worker.paths["decode"] and (worker.paths["slice"] or seed >= 4)


@pytest.mark.parametrize(
    ("has_wide_items", "tokens", "path"),
    [(False, 96, "decode"), (False, 97, "slice"), (True, 512, "decode"), (True, 513, "slice")],
)
def test_a_turn_is_gathered_only_if_decode_attention_is_unfit(
    has_wide_items, tokens, path, monkeypatch
):
    monkeypatch.setattr(facts, "_has_wide_items", lambda: has_wide_items)
    with serving(setting("config.scheduler_config.max_num_batched_tokens", 600)) as running:
        worker = Worker(running)
        request = worker.admit("0", bits(random.Random(0), 200 + tokens))
        worker.run([worker.schedule(request, 200)])
        worker.paths.clear()
        worker.run([worker.schedule(request, tokens)])
    assert set(worker.paths) & {"decode", "slice"} == {path}


def test_a_hit_on_a_whole_offloaded_prompt_keeps_its_last_tile():
    with serving() as running:
        worker = Worker(running)
        request = worker.admit("0", bits(random.Random(0), 2 * TILE), is_offloaded=True)
        for _ in range(2):
            worker.run([worker.schedule(request, 1)])
            request.append_output_token_ids([1])


def test_a_tile_that_rejected_drafts_finished_is_encoded_again():
    with serving() as running:
        worker = Worker(running)
        request = worker.admit("0", [0] * (TILE - 3))
        worker.run([worker.schedule(request, TILE - 3, drafts=[1] * DRAFTS)])
        request.append_output_token_ids([0] * 200)
        for tokens in (4, 150, 1):
            worker.run([worker.schedule(request, tokens)])


@pytest.mark.parametrize(
    ("tokens", "longest", "mode", "has_keys"),
    [(200, 200, "NONE", True), (9, 1, "PIECEWISE", True), (9, 1, "FULL", False)],
)
def test_the_fused_write_gives_attention_the_rotated_keys_if_it_may_need_them(
    tokens,
    longest,
    mode,
    has_keys,
    vllms_ops_on_the_cpu,  # noqa: F811
):
    def attend(impl, layer, query, key, *_, output, **__):
        output.copy_(key.repeat(1, HEADS // KV_HEADS, 1))

    def compiler(module, _):
        assert "kvslice::rope_and_update_with_keys" in fusion.rewrite(module, SPLITS)
        assert "with_keys" in module.code
        return split_graph(module, fusion.rewrite(module, SPLITS))[0]

    compact.register()
    torch.compiler.reset()
    with building() as config, mock.patch.object(KVSliceCompactImpl, "forward", attend):
        block = Block(backend=BACKENDS[INT4.name], cache_dtype=INT4.name)
        recent.add_companions(config)
        companion, results = block.attn.impl.recent, []
        inputs = torch.randint(50, (tokens,)), torch.randn(tokens, (HEADS + 2 * KV_HEADS) * SIZE)
        slots = {NAME: torch.arange(tokens), companion.layer_name: torch.arange(tokens) - 3}
        step = {NAME: SimpleNamespace(max_query_len=longest)}
        for model in (block, torch.compile(block, backend=compiler, fullgraph=True)):
            companion.kv_cache = torch.zeros(13, KV_HEADS, 16, 2 * SIZE)
            with set_forward_context(
                step, config, slot_mapping=slots, cudagraph_runtime_mode=CUDAGraphMode[mode]
            ):
                results.append((companion.kv_cache, model(*inputs))[: 1 + has_keys])
    for expected, found in zip(*results, strict=True):
        assert (found - expected).norm() < 0.01 * expected.norm()


def test_vllms_dummy_requests_leave_the_null_block_alone():
    with serving() as running:
        worker = Worker(running)
        worker.tables["0"] = [0] * 2, [0] * 8
        worker.run([SimpleNamespace(name="0", start=0, tokens=[0] * 2 * TILE, hit=0)])


def test_the_selector_refuses_an_engine_without_the_hybrid_manager():
    with building() as config, pytest.raises(ValueError, match="hybrid KV cache manager is off"):
        config.scheduler_config.disable_hybrid_kv_cache_manager = True
        choose(None, AttentionSelectorConfig(SIZE, torch.bfloat16, INT4.name, None))


@pytest.mark.parametrize(
    ("managers", "has_own_groups", "cause"),
    [
        ([], True, "groups its cache by itself"),
        ([CrossAttentionManager], False, "does not know this mix"),
        ([MambaManager, SlidingWindowManager], False, "sliding windows beside Mamba layers"),
        ([SlidingWindowManager], False, "cannot offload a model or drafter that has sliding"),
    ],
)
def test_layers_whose_hits_could_end_inside_a_tile_are_refused(managers, has_own_groups, cause):
    attention = AttentionSpec(block_size=TILE, num_kv_heads=1, head_size=SIZE, dtype=torch.uint8)
    specs = {MambaManager: MambaSpec(TILE, (), ())}
    layers = {x: SimpleNamespace(manager_cls=x, spec=specs.get(x, attention)) for x in managers}
    config = mock.Mock(**{"model_config.supports_kv_cache_grouping": has_own_groups})
    config.kv_transfer_config = "offload" in cause or None
    with pytest.raises(ValueError, match=cause):
        paging._require_room_for_recent_tokens(config, layers)


def test_drafts_of_a_whole_tile_are_refused():
    refusal = pytest.raises(ValueError, match="num_speculative_tokens must be at least 1 lower")
    with refusal, serving(speculating(TILE - 1)):
        pass
