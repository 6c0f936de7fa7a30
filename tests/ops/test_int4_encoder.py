"""The encoder and the gather of `kvslice_int4`, against the format's reference."""

import pytest
import torch

from tests.ops.int4_steps import RECENT, TILE, Int4Step, check_encoder, each_kernel
from tests.ops.steps import Row
from tests.ops.test_arguments import CUDA_KEY, needs_library
from tests.ops.test_compact_kernels import on_each_device
from vllm_kvslice.formats import INT4
from vllm_kvslice.ops import int4
from vllm_kvslice.ops.slices import gather_slots


def awkward(rows):
    """Give the tokens every magnitude, and add a shared part, zeros, a NaN and infinities."""
    rows[:200] *= torch.logspace(-3, 3, 200)[:, None, None]
    rows[200:400, :, 3] += 40
    rows[400:600], rows[610, :, 1:] = 0, 0
    rows[700, 0, 9], rows[800, 1, 0], rows[900, 0, -1] = torch.nan, torch.inf, -torch.inf
    return rows


@each_kernel
@pytest.mark.parametrize("is_dense", [False, True])
def test_the_encoder_agrees_with_the_reference(device, size, dtype, is_dense):
    rows = [Row(1100, 1100), Row(63), Row(64), Row(65), Row(0), Row(0, 0), Row(194, 4)]
    rows += [Row(300, 200), Row(320), Row(384, 65), Row(448, 128), Row(128, 130), Row(128, 0)]
    hits = {8: 320, 9: 320, 10: 320}
    options = {"size": size, "block": 128, "hits": hits, "magnitudes": awkward}
    check_encoder(Int4Step(device, rows, query_dtype=dtype, **options).fill(), rows, is_dense)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [[Row(128)] * 2048, [Row(40_000, 39_990), Row(64)]])
def test_the_encoder_takes_large_steps(rows):
    check_encoder(Int4Step("cuda", rows, kv_heads=8).fill(), rows, is_dense=False)


@on_each_device
def test_a_tile_that_rejected_drafts_completed_is_encoded_again(device):
    """The first step's last three tokens cross the edge. All are rejected, and are NaN."""
    edge, later = 3 * TILE, 3 * TILE + RECENT
    step = Int4Step(device, [Row(later, later)]).fill()
    drafts = step.recent_slots(0, range(edge - 2, edge + 1))
    accepted = step.recent[drafts]
    step.recent[drafts] = torch.nan
    for context, length in ((0, edge - 3), (edge - 3, edge + 1), (edge - 2, edge + 2)):
        step.seq_lens[0], step.query_starts[1] = length, length - context
        step.encode_tiles(step.cache)
        if context:
            step.recent[drafts] = accepted
    step.rows, step.starts = [Row(later)], [0, 1]
    step.seq_lens[0], step.query_starts[1] = later, 1
    assert step.boundary(0) == edge
    coded, exact = step.cached(0, range(edge)), step.dense[step.slots(0, range(edge))]
    assert (coded - exact)[-TILE:].norm() < 0.15 * exact[-TILE:].float().norm()
    step.check()


@each_kernel
def test_the_gather_reads_the_tiles_back(device, size, dtype):
    rows = [Row(16 * TILE + RECENT)]
    step = Int4Step(device, rows, query_dtype=dtype, size=size, magnitudes=awkward).fill()
    slots = step.slots(0, range(16 * TILE))[torch.randperm(16 * TILE)[:777]]
    slots[[7, 60]], slots[8] = -1, -2
    gathered = torch.full((2, 777, 2, size), 7.0, dtype=dtype, device=device)
    gather_slots(*gathered, step.cache, step.cache, slots, INT4)
    exact = torch.stack(int4.read(step.cache, slots[slots >= 0], size)).double()
    found, is_finite = gathered[:, slots >= 0].double(), exact.isfinite().all(-1)
    assert not is_finite.all() and found[~is_finite].isnan().all()
    assert ((found - exact).norm(dim=-1) <= 0.004 * exact.norm(dim=-1))[is_finite].all()
    assert not gathered[:, [7, 60]].any() and (gathered[:, 8] == 7).all()


def encoder_arguments():
    step = Int4Step("cpu", [Row(70, 3)], size=64).fill()
    keys, values = step.options["recent"]
    return {
        "kv_cache": step.cache, "recent_keys": keys, "recent_values": values,
        "block_table": step.table, "recent_table": step.recent_table, "seq_lens": step.seq_lens,
        "query_starts": step.query_starts, "tokens": 3, "key": keys[0, :3], "value": values[0, :3],
    }  # fmt: skip


@pytest.mark.parametrize("is_library", [False, pytest.param(True, marks=needs_library)])
@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("kv_cache", lambda t: t[:, :32]),
        ("kv_cache", lambda t: t[:, :, :1]),
        ("kv_cache", lambda t: t.contiguous()),
        ("recent_keys", lambda t: t.float()),
        ("recent_values", lambda t: t.half()),
        ("recent_values", lambda t: t[:1]),
        ("recent_table", lambda t: t.long()),
        ("recent_table", lambda t: t[:0]),
        ("seq_lens", lambda t: t.long()),
        ("query_starts", lambda t: t[:1]),
        ("key", lambda t: t[:2]),
        ("key", lambda t: None),
        ("value", lambda t: t.half()),
    ],
)
def test_the_encoder_names_a_bad_argument(is_library, name, spoil):
    good, op = encoder_arguments(), torch.ops.kvslice.encode_tiles.default
    arguments = (good | {name: spoil(good[name])}).values()
    with pytest.raises(ValueError, match=f"^kvslice: {name} (?!must be on)"):
        op.redispatch(CUDA_KEY, *arguments) if is_library else op(*arguments)


@needs_library
def test_good_arguments_reach_the_librarys_last_check():
    op = torch.ops.kvslice.encode_tiles.default
    with pytest.raises(ValueError, match="key must be on the same CUDA device"):
        op.redispatch(CUDA_KEY, *encoder_arguments().values())
