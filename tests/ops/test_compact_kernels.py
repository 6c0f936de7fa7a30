"""The ops on a compact cache, against the formats' reference and float64."""

import random

import pytest
import torch

from tests.ops.steps import COMPACT, COMPACT_HEAD_SIZES, Row, Step, on_prefix, random_forest
from tests.ops.test_arguments import CUDA_KEY, needs_library
from tests.ops.test_rope import Layer
from tests.ops.writes import DEVICES
from vllm_kvslice import ops
from vllm_kvslice.formats import BY_NAME, INT8
from vllm_kvslice.ops import compact
from vllm_kvslice.ops.slices import gather_slots

on_each_device = pytest.mark.parametrize("device", DEVICES)
formats = pytest.mark.parametrize("name", COMPACT)
sizes = pytest.mark.parametrize("size", COMPACT_HEAD_SIZES)
in_16_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def unused(name, blocks, heads, size, device, block_size=48):
    """Every scale is NaN."""
    return compact.zeros(name, blocks, block_size, heads, size, device=device).fill_(0xFF)


def write(key, value, cache, slots, name):
    ops.reshape_and_cache_flash(key, value, cache, cache, slots, name, key, key)


def awkward_rows(size, dtype, device):
    """Keys and values of every magnitude, with zeros, outliers, a NaN and infinities."""
    torch.manual_seed(0)
    rows = torch.randn(77, 8, size, device=device)
    widest = 30 if dtype == torch.bfloat16 else 2
    rows[:40] *= torch.logspace(-widest, widest, 40, device=device)[:, None, None]
    rows[40:50, :, 3] *= 100
    rows[50], rows[51, :, 1:], rows[52] = 0, 0, 1
    rows[53, 2, 9], rows[54, 6, 0], rows[55, 3, -1] = torch.nan, torch.inf, -torch.inf
    return rows.to(dtype).split([2, 3, 3], dim=1)[1:]


@on_each_device
@formats
@sizes
@in_16_bits
def test_the_write_is_within_one_code_and_the_gather_reads_it_back(device, name, size, dtype):
    key, value = awkward_rows(size, dtype, device)
    slots = torch.randperm(3 * 48, device=device)[:75]  # The last two rows are padding.
    slots[[7, 60]] = -1
    found, expected = (unused(name, 3, 3, size, device) for _ in range(2))
    write(key, value, found, slots, name)
    compact.write(BY_NAME[name], key, value, expected, slots)
    assert compact.code_distance(BY_NAME[name], found, expected, size) <= compact.ONE_CODE
    assert (found != expected).float().mean() < 0.05

    slots[8] = -2
    gathered = torch.full((2, 75, 3, size), 7.0, dtype=dtype, device=device)
    gather_slots(*gathered, found, found, slots, BY_NAME[name])
    exact = torch.stack(compact.read(BY_NAME[name], found, slots[slots >= 0], size)).double()
    rows, is_finite = gathered[:, slots >= 0].double(), exact.isfinite().all(-1)
    assert (~is_finite).sum() == 3 and rows[~is_finite].isnan().all()
    assert ((rows - exact).norm(dim=-1) <= 0.004 * exact.norm(dim=-1))[is_finite].all()
    assert not gathered[:, [7, 60]].any() and (gathered[:, 8] == 7).all()


@on_each_device
@formats
@in_16_bits
@pytest.mark.parametrize("tokens", [9, 37])
@pytest.mark.parametrize(
    ("size", "rotary", "neox"),
    [(128, 128, True), (128, 48, True), (64, 64, False), (64, 20, True), (256, 64, True)],
)
def test_the_fused_write(device, name, dtype, tokens, size, rotary, neox):
    layer = Layer(device, dtype, size, rotary, neox)
    layer.kept = torch.arange(tokens, device=device)
    (query, key), slots = layer.exact(), layer.slots[: tokens - 2]
    found, expected = (unused(name, 2, 3, size, device) for _ in range(2))
    rope = layer.rope | {"positions": layer.rope["positions"][:tokens]}
    rows = [each[:tokens] for each in layer.rows]
    out = ops.rope_and_cache(*rows, found, found, slots, name, key, key, **rope)
    compact.write(BY_NAME[name], key, rows[2], expected, slots)
    assert compact.code_distance(BY_NAME[name], found, expected, size) <= compact.ONE_CODE
    torch.testing.assert_close(out, query[:tokens].to(dtype))


@on_each_device
@formats
@pytest.mark.parametrize("seed", range(16))
def test_random_steps(device, name, seed):
    rng, is_large = random.Random(seed), device == "cuda"
    block = rng.choice([16, 48, 64, 272])
    requests = rng.choice([1, 2, 5, 33, 150] if is_large else [1, 2, 5])
    most_blocks = 1 + (1500 if is_large else 50) // block
    Step(
        device,
        random_forest(rng, requests, block, most_blocks, rng.choice([1, 1, 4, 8])),
        dtype=name,
        query_dtype=rng.choice([torch.bfloat16, torch.float16]),
        kv_heads=rng.choice([1, 2, 3, 8, 20] if is_large else [1, 2]),
        group=rng.choice([1, 2, 4, 5, 8, 12, 16, 32]),
        size=rng.choice(COMPACT_HEAD_SIZES),
        block=block,
        window=rng.choice([None, None, None, 1, 17, 700]),
        sinks=rng.choice([None, None, torch.float32, torch.bfloat16]),
        softcap=rng.choice([0.0, 0.0, 5.0, 50.0]),
        padding=rng.choice([1, 3]),
        sharpness=rng.choice([0.1, 2, 5]),
    ).fill().check()


def scaled(keys, values):
    def magnitudes(rows):
        key, value = rows.chunk(2, -1)
        return torch.cat([key * keys(len(rows)), value * values(len(rows))], -1)

    return magnitudes


@on_each_device
@formats
@pytest.mark.parametrize("keys", [1e-30, 1, 1e30])
@pytest.mark.parametrize("values", [0, 1e-30, 1e30])
def test_any_magnitude(device, name, keys, values):
    rows = [Row(300, 3), *on_prefix(40, 20, 3)]
    step = Step(device, rows, name, magnitudes=scaled(lambda _: keys, lambda _: values)).fill()
    step.query /= keys
    step.check(floor=0)


@on_each_device
@formats
def test_each_token_may_have_a_magnitude_of_its_own(device, name):
    def spread(low, high):
        return lambda tokens: 10 ** torch.empty(tokens, 2, 1).uniform_(low, high)

    magnitudes = scaled(spread(-30, 0), spread(-30, 30))
    Step(device, [Row(300, 3), *on_prefix(40, 20, 3)], name, magnitudes=magnitudes).fill().check()


@pytest.mark.gpu
@formats
@sizes
@pytest.mark.parametrize("tokens", [12, 32])
@pytest.mark.parametrize(("logit", "value"), [(8, 1), (100, 1), (0, 300), (0, 1e20), (30, 1e-20)])
def test_a_late_key_may_outgrow_the_earlier_ones(name, size, tokens, logit, value):
    """A wide item guesses that it will not. There are so many KV heads that no tile is split."""
    step = Step("cuda", [Row(1000, tokens)], name, kv_heads=80, size=size).fill()
    step.query[..., :16] = 2
    slot = step.slots(0, range(600, 601))
    key, stored = step.read(slot).bfloat16().chunk(2, -1)
    key[..., :16] = logit * size**0.5 / 32
    write(key, stored * value, step.cache, slot, name)
    step.sharpness += logit / 8  # The query's rounding error grows with this key's norm.
    step.check()


@on_each_device
@formats
@pytest.mark.parametrize("size", COMPACT_HEAD_SIZES)
def test_a_key_that_dominates_keeps_its_weight(device, name, size):
    """Rounded to bfloat16, its weight times its scale would be off by up to 0.004."""
    rows = [Row(300, tokens) for tokens in (1, 4, 8, 15, 70)]
    step = Step(device, rows, name, torch.float16, size=size, window=1).fill()
    (out, _), (exact, _) = step.run(), step.exact()
    assert ((out - exact).norm(dim=-1) <= 0.001 * exact.norm(dim=-1)).all()


@on_each_device
@formats
@pytest.mark.parametrize(("requests", "window"), [(4, None), (30, None), (30, 700)])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("where", ["query", "key", "value"])
def test_what_is_not_finite_shows_in_its_request_alone(
    device, name, requests, window, poison, where
):
    step = Step(device, on_prefix(requests, 50, 3), name, window=window).fill()
    slot = step.slots(0, range(801, 802))
    key, value = step.read(slot).bfloat16().chunk(2, -1)
    {"query": step.query, "key": key, "value": value}[where][0, :, 5] = poison
    write(key, value, step.cache, slot, name)
    result = step.run()
    assert not result[0][0].isfinite().any()
    step.check(result, tokens=slice(1, None))


@pytest.mark.gpu
@formats
def test_offsets_past_2_to_the_32(name):
    step = Step("cuda", [Row(700), *on_prefix(20, 40, 3)], name).fill()
    slots = torch.cat([step.slots(row, range(step.rows[row].length)) for row in range(21)]).unique()
    rows = step.read(slots).bfloat16().chunk(2, -1)
    first = 2**32 // step.cache.stride(0) + 1
    step.cache = unused(name, first + step.cache_blocks, 2, 128, "cuda", block_size=16)
    step.table, slots = step.table + first, slots + first * 16
    write(*rows, step.cache, slots, name)
    step.check()
    gathered = torch.empty(2, *rows[0].shape, dtype=torch.bfloat16, device="cuda")
    gather_slots(*gathered, step.cache, step.cache, slots, BY_NAME[name])
    assert (gathered - torch.stack(rows)).norm() < 0.15 * gathered.norm()
    assert (step.cache[:first] == 0xFF).all()


@on_each_device
@pytest.mark.parametrize("op", ["write", "gather"])
def test_a_slot_past_the_end_is_reported(device, op):
    cache, slots = unused(COMPACT[0], 1, 1, 64, device), torch.tensor([48], device=device)
    rows = torch.ones(2, 1, 1, 64, dtype=torch.bfloat16, device=device)
    with pytest.raises(RuntimeError, match="held 48"):
        if op == "write":
            write(*rows, cache, slots, INT8.name)
        else:
            gather_slots(*rows, cache, cache, slots, INT8)
        cache.cpu()
        ops.raise_if_faulted()
    assert (cache == 0xFF).all()


@pytest.mark.parametrize("is_library", [False, pytest.param(True, marks=needs_library)])
@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("key_cache", lambda cache: unused(COMPACT[1], 2, 2, 64, "cpu")),
        ("key_cache", lambda cache: cache.contiguous()),
        ("key_cache", lambda cache: cache[:, :24]),
        ("key_cache", lambda cache: cache[:, :, :1]),
        ("key_cache", lambda cache: cache.view(torch.int8)),
        ("value_cache", torch.clone),
        ("value", lambda value: value[..., :32]),
    ],
)
def test_a_bad_argument_is_named(is_library, name, spoil):
    cache, rows = unused(COMPACT[0], 2, 2, 64, "cpu"), torch.ones(3, 2, 64, dtype=torch.bfloat16)
    good = {"key": rows, "value": rows, "key_cache": cache, "value_cache": cache}
    arguments = (
        *(good | {name: spoil(good[name])}).values(),
        torch.arange(3),
        INT8.number,
        rows,
        rows,
    )
    op = torch.ops.kvslice.reshape_and_cache_flash.default
    with pytest.raises(ValueError, match=f"^kvslice: {name} (?!must be on)"):
        op.redispatch(CUDA_KEY, *arguments) if is_library else op(*arguments)
    assert (cache == 0xFF).all()
