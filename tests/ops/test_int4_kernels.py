"""Attention on `kvslice_int4`, against float64 on the decoded cache."""

import os
import random
from pathlib import Path

import pytest
import torch

from tests.ops.int4_steps import RECENT, TILE, Int4Step, check_encoder, each_kernel
from tests.ops.steps import Row, on_prefix, random_forest
from tests.ops.test_compact_kernels import on_each_device, scaled, unused
from tests.ops.test_plan import counted
from vllm_kvslice import ops
from vllm_kvslice.formats import INT4
from vllm_kvslice.ops.slices import gather_slots

CAPTURES = os.environ.get("KVSLICE_TEST_CAPTURES")


def sharing(requests, tiles, own, tokens=1, name="prefix"):
    return on_prefix(requests, tiles, own, tokens, name, block=TILE)


@each_kernel
@pytest.mark.parametrize(
    ("longest_query", "share"), [(1, False), (3, False), (1, True), (45, True)]
)
def test_every_kernel(device, size, dtype, longest_query, share):
    """The items have 4 to 128 rows, which takes each way of dividing a thread block.

    The longest query and `share` decide which kernel runs, and how many warpgroups share an SM.
    """
    groups = [row for n in (2, 3, 7, 11, 20) for row in sharing(n, 14, 70, name=n)]
    ragged = [Row(1), Row(0), Row(15, 2), Row(17, 8), Row(0, 0), Row(2, 5), Row(1500, 3)]
    rows = [*ragged, Row(700, 12), Row(300, 45), *groups]
    rows = [row for row in rows if row.tokens <= longest_query]
    Int4Step(device, rows, query_dtype=dtype, size=size, share=share, padding=2).fill().check()


@each_kernel
@pytest.mark.parametrize("sharpness", [0.1, 2])
def test_long_queries_read_their_own_keys_from_the_step(device, size, dtype, sharpness):
    """The contexts end on each side of a group of 16 tiles, of a stage, and of a run of 16 keys."""
    contexts = [0, 1, 37, 96, 160, 1100, 1130, 1190] if device == "cuda" else [0, 37, 200]
    rows = [Row(context + tokens, tokens) for context in contexts for tokens in (97, 107)]
    rows += [Row(500, RECENT), Row(300), Row(100, 130), Row(256 + 300, 300)]
    options = {"query_dtype": dtype, "size": size, "sharpness": sharpness, "padding": 2}
    step = Int4Step(device, rows, hits={len(rows) - 1: 256}, **options)
    step.fill().give_own_rows().check()


@pytest.mark.gpu
@pytest.mark.parametrize("size", INT4.head_sizes)
@pytest.mark.parametrize("tokens", [12, 32])
def test_a_wide_item_takes_any_number_of_tiles(size, tokens):
    """There are so many KV heads that no tile is split."""
    rows = [Row(tiles * TILE + 60, tokens) for tiles in (*range(5), *range(14, 21), 33, 34, 35)]
    Int4Step("cuda", rows, kv_heads=80, size=size, sharpness=0.3).fill().check()


def share_of_the_formats_error(step):
    """Return the kernel's RMS error on the stored cache, over what storing that cache costs."""
    assert step.rounding().all() or step.device == "cpu"
    (out, _), (stored, _) = step.run(), step.exact()
    step.cached = lambda request, keys: step.dense[step.slots(request, keys)]
    unquantised, _ = step.exact()
    del step.cached
    share = float((out - stored).norm() / (stored - unquantised).norm())
    print(f"\nthe kernel adds {share:.3f} of the format's error")
    return share


@pytest.mark.gpu
@pytest.mark.parametrize("size", INT4.head_sizes)
@pytest.mark.parametrize("needle", [0, 70_001, 130_000])
@pytest.mark.parametrize("logit", [8, 12, 20, 200])
def test_a_needle_in_flat_keys(size, needle, logit):
    """With a logit of 12, the needle weighs about as much as all the other keys.

    With 200, its weight overflows unless the row's maximum is updated first.
    """
    length = 2**17
    step = Int4Step("cuda", [Row(length, 32)], kv_heads=1, size=size, sharpness=0.1).fill()
    direction = torch.randn(size, device="cuda").sign()
    step.query += (0.3 * direction).bfloat16()
    key = direction * logit / 0.3 / size**0.5
    step.dense[step.slots(0, range(needle, needle + 1)), :, :size] = key.bfloat16()
    step.dense[..., size:] += 1  # A sum that loses small weights then shows it.
    step.store(0)
    assert share_of_the_formats_error(step) < 0.2


@each_kernel
@pytest.mark.parametrize("tokens", [1, 4])
def test_lengths_on_each_side_of_a_tiles_edge(device, size, dtype, tokens):
    edges = [TILE, RECENT, RECENT + TILE, RECENT + 4 * TILE, RECENT + 8 * TILE]
    rows = [Row(edge + off, tokens) for edge in edges for off in range(-1, tokens + 2)]
    Int4Step(device, rows, query_dtype=dtype, size=size, kv_heads=1).fill().check()


@each_kernel
def test_a_prefix_hit_has_no_recent_tokens(device, size, dtype):
    """Request 2 and the next two resume at the last token of a tile that is already encoded."""
    rows = [Row(321), Row(330, 10), Row(320), Row(323, 4), Row(64), Row(400)]
    hits = {0: 320, 1: 320, 2: 320, 3: 320, 4: 64, 5: 384}
    Int4Step(device, rows, query_dtype=dtype, size=size, hits=hits).fill().check()


@pytest.mark.parametrize(
    ("device", "seed"),
    [
        *(("cpu", seed) for seed in range(8)),
        *(pytest.param("cuda", seed, marks=pytest.mark.gpu) for seed in range(40)),
    ],
)
def test_random_steps(device, seed):
    rng, is_large = random.Random(seed), device == "cuda"
    block = rng.choice([64, 64, 128, 320])
    requests = rng.choice([1, 2, 5, 33, 150] if is_large else [1, 2, 5])
    most_blocks = 1 + (1500 if is_large else 200) // block
    most_tokens = rng.choice([1, 1, 4, 8, 100 if requests < 10 else 20])
    rows = random_forest(rng, requests, block, most_blocks, most_tokens)
    hits = {r: max(row.length - row.tokens, 0) // block * block for r, row in enumerate(rows)}
    step = Int4Step(
        device,
        rows,
        query_dtype=rng.choice([torch.bfloat16, torch.float16]),
        kv_heads=rng.choice([1, 2, 3, 8, 20] if is_large else [1, 2]),
        group=rng.choice([1, 2, 4, 5, 8, 12, 16, 32]),
        size=rng.choice(INT4.head_sizes),
        block=block,
        recent_block=block // rng.choice([1, 4]),
        hits={r: hit for r, hit in hits.items() if rng.random() < 0.2},
        sinks=rng.choice([None, None, torch.float32, torch.bfloat16]),
        softcap=rng.choice([0.0, 0.0, 5.0, 50.0]),
        padding=rng.choice([1, 3]),
        sharpness=rng.choice([0.1, 2, 5]),
    )
    counted(step)
    step.fill().check()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "kv_heads"),
    [
        ([Row(300_000)], 1),
        ([Row(150_000, 4), Row(0), *[Row(300)] * 60], 1),
        ([Row(1 + i % 290) for i in range(2048)], 8),
        (sharing(130, 40, 20) + sharing(20, 70, 900, 2, "other"), 8),
        ([Row(2500, 2100), *sharing(40, 25, 20)], 8),
        ([Row(20_000), Row(900), Row(70, 12)], 150),
    ],
)
def test_large_steps(rows, kv_heads):
    Int4Step("cuda", rows, kv_heads=kv_heads).fill().check()


@on_each_device
def test_a_shared_read_stops_at_the_earliest_boundary(device):
    rows = [Row(40 * TILE + own, 1, (("prefix", 40),)) for own in (1, 500, 600, 700)]
    step = Int4Step(device, rows)
    attended, read = counted(step)
    assert attended - read >= 3 * step.boundary(0)
    for item in step.plan().work_items():
        if len(item.visible) > 1:
            assert item.keys.stop <= min(map(step.boundary, item.visible))


@on_each_device
@pytest.mark.parametrize("keys", [0, 1e-25, 1, 1e25])
@pytest.mark.parametrize("values", [0, 1e-30, 1e30])
def test_any_magnitude(device, keys, values):
    rows = [Row(500), Row(300, 3), Row(450, 6), *sharing(9, 6, 3)]
    step = Int4Step(device, rows, magnitudes=scaled(lambda _: keys, lambda _: values)).fill()
    step.query /= keys or 1
    step.check(floor=0)


@on_each_device
def test_each_token_may_have_a_magnitude_of_its_own(device):
    def spread(low, high):
        return lambda tokens: 10 ** torch.empty(tokens, 2, 1).uniform_(low, high)

    rows = [Row(500), Row(450, 6), *sharing(9, 6, 3)]
    Int4Step(device, rows, magnitudes=scaled(spread(-30, 0), spread(-30, 30))).fill().check()


@each_kernel
def test_a_large_part_that_all_keys_share_costs_no_precision(device, size, dtype):
    """It makes the logits about 1,000, so a query of 15 bits would move them by 0.1."""

    def biased(rows):
        rows[..., [5, 11]] += 4000
        return rows

    rows = [Row(400), Row(400, 4), Row(400, 7)]
    step = Int4Step(device, rows, query_dtype=dtype, size=size, magnitudes=biased, sharpness=3)
    step.fill().check()


@on_each_device
def test_tiles_of_zero_bytes_stand_for_zeros(device):
    step = Int4Step(device, [Row(500), Row(400, 5)]).fill()
    step.cache.zero_()
    assert not step.cached(0, range(TILE)).any()
    step.check()


@on_each_device
@pytest.mark.parametrize(("requests", "size"), [(2, 64), (12, 64), (12, 128)])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", ["query", "key", "value", "recent key", "recent value"])
def test_what_is_not_finite_shows_in_its_request_alone(device, requests, size, poison, where):
    step = Int4Step(device, sharing(requests, 12, RECENT + TILE), kv_heads=1, size=size).fill()
    position = step.rows[0].length - 1 if "recent" in where else 12 * TILE + 1
    key, value = step.dense[int(step.slots(0, range(position, position + 1)))].chunk(2, -1)
    {"query": step.query[0], "key": key, "value": value}[where.split()[-1]][:, 5] = poison
    step.query[0, :, 5].abs_()  # An infinite key must not get the logit -inf.
    step.store(0)
    result = step.run()
    assert not result[0][0].isfinite().all(-1).any()
    step.check(result, tokens=slice(1, None))


@on_each_device
@pytest.mark.skipif(not CAPTURES, reason="needs KVSLICE_TEST_CAPTURES; see tests/ops/capture.py")
@pytest.mark.parametrize("path", sorted(Path(CAPTURES).glob("*.pt")) if CAPTURES else [None])
@pytest.mark.parametrize("tokens", [1, 4, 48])
def test_a_real_models_tensors(device, path, tokens):
    for query, key, value in torch.load(path, map_location=device):
        length, heads, size = key.shape
        step = Int4Step(
            device,
            [Row(length, tokens)],
            kv_heads=heads,
            group=query.shape[1] // heads,
            size=size,
            sharpness=10,  # This sets the tolerance of the log-sum-exp.
        ).fill()
        step.query = query[-tokens:]
        step.dense[step.slots(0, range(length))] = torch.cat([key, value], -1)
        step.store(0)
        step.check()
        if step.rounding().all():
            assert share_of_the_formats_error(step) < 0.2
        check_encoder(step, [Row(length, length - step.boundary(0))], is_dense=False)


@pytest.mark.gpu
def test_one_graph_encodes_and_attends_as_requests_grow():
    """The recent cache holds every token, and each replay is the step that ends at `length`."""
    step = Int4Step("cuda", [Row(600, 600)] * 3).fill()
    step.rows, step.starts, step.tokens = [Row(4, 4)] * 3, [0, 4, 8, 12], 12
    step.query, step.query_starts = step.query[:12], step.query_starts // 150
    step.seq_lens.fill_(4)
    step.check()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step.encode_tiles(step.cache)
        result = step.run()
    for length in range(4, 500, 3):  # One draft is rejected in every step.
        step.rows = [Row(length + 20 * request, 4) for request in range(3)]
        step.seq_lens.copy_(torch.tensor([row.length for row in step.rows]))
        graph.replay()
        if length % 17 == 0:
            step.check(result)


@pytest.mark.gpu
def test_offsets_past_2_to_the_32():
    rows = [Row(700, 700), Row(320)]
    step = Int4Step("cuda", rows).fill()
    first = 2**32 // step.cache.stride(0) + 1
    large = unused(INT4.name, first + step.cache_blocks, 2, 128, "cuda", block_size=TILE)
    large[first:] = step.cache
    step.cache, step.table = large, step.table + first
    step.encode_tiles(large)
    step.check()
    gathered = torch.empty(2, 640, 2, 128, dtype=torch.bfloat16, device="cuda")
    slots = step.slots(0, range(640))
    gather_slots(*gathered, large, large, slots, INT4)
    exact = torch.stack(step.dense[slots - first * TILE].chunk(2, -1))
    assert (gathered - exact).norm() < 0.2 * exact.norm()
    assert (large[:first] == 0xFF).all()


@on_each_device
@pytest.mark.parametrize("op", ["attend", "encode"])
@pytest.mark.parametrize("name", ["block_table", "recent_table", "seq_lens", "query_starts"])
@pytest.mark.parametrize("held", [10**6, -1])
@pytest.mark.usefixtures("leaves_no_fault")
def test_a_value_out_of_range_is_reported(device, op, name, held):
    step = Int4Step(device, [Row(320)]).fill()
    tensor = step.table if name == "block_table" else getattr(step, name)
    tensor.view(-1)[1 if name == "query_starts" else 0 :] = held
    with pytest.raises(RuntimeError, match=f"{name} held {held}"):
        step.run() if op == "attend" else step.encode_tiles(step.cache)
        step.cache.cpu()
        ops.raise_if_faulted()


@on_each_device
@pytest.mark.parametrize(
    ("name", "spoil"),
    [("key", lambda t: t[:5]), ("key", lambda t: t.half()), ("value", lambda t: t[:, :1])],
)
def test_bad_own_rows_are_named(device, name, spoil):
    step = Int4Step(device, [Row(200, 100)], size=64).fill().give_own_rows()
    step.options[name] = spoil(step.options[name])
    with pytest.raises(ValueError, match=f"^kvslice: {name} must"):
        step.run()
    del step.options[name]
    with pytest.raises(ValueError, match="key and value must be given together"):
        step.run()


@on_each_device
def test_what_the_format_cannot_do_is_refused(device):
    step = Int4Step(device, [Row(70, 3)], size=64).fill()
    for change, rule in [
        ({"window": 16}, "window must be None"),
        ({"block_size": 32}, "block_size must be a multiple of 64"),
        ({"recent_table": None}, "recent_table must be given"),
        ({"recent_block_size": 8}, "recent_block_size must be a multiple of 16"),
        ({"cache_dtype": "kvslice_int8"}, "recent_table must be given"),
    ]:
        with pytest.raises(ValueError, match=rule):
            step.plan(**change)
    keys, values = step.options["recent"]
    for step.options["recent"], rule in [
        (None, "recent must be given"),
        ((keys[:, :8], values[:, :8]), "recent must have the planned block size"),
        ((keys.half(), values.half()), "recent_keys must"),
        ((keys, values[:1]), "recent_values must"),
    ]:
        with pytest.raises(ValueError, match=rule):
            step.run()
    write = keys[0], values[0], *step.caches, torch.arange(16, device=device), INT4.name, keys, keys
    with pytest.raises(ValueError, match="kv_cache_dtype must be in"):
        ops.reshape_and_cache_flash(*write)
