"""Prefills on a compact cache, against float64. On the CPU, FlashAttention is a stand-in."""

import random
from types import SimpleNamespace

import pytest
import torch
from vllm.v1.attention.backends import fa_utils

from tests.backends.cuda.steps import flash_attention
from tests.ops.steps import COMPACT, Row, Step, on_prefix
from tests.ops.writes import DEVICES
from vllm_kvslice import ops
from vllm_kvslice.backends.cuda import widened
from vllm_kvslice.backends.cuda.step import Step as HostStep
from vllm_kvslice.backends.cuda.support.features import Engine, LayerKind
from vllm_kvslice.backends.cuda.support.verdicts import Support
from vllm_kvslice.backends.cuda.support.widening import Widening
from vllm_kvslice.settings import Settings

pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(autouse=True)
def widened_slots(monkeypatch, device):
    """How many slots each call decoded."""
    if device == "cpu":
        monkeypatch.setattr(fa_utils, "flash_attn_varlen_func", flash_attention, raising=False)
        monkeypatch.setattr(widened, "_flash_version", lambda: 3)
    counts, widen = [], widened.gather_slots

    def counted(key, value, key_cache, value_cache, slots, cache_format):
        key.fill_(torch.nan), value.fill_(torch.nan)
        counts.append(int((slots >= 0).sum()))
        widen(key, value, key_cache, value_cache, slots, cache_format)

    monkeypatch.setattr(widened, "gather_slots", counted)
    return counts


def attend(step, workspace=None, overshoot=0, is_draft=False, first_row=0):
    longest = max(row.length for row in step.rows)
    common = SimpleNamespace(
        num_reqs=len(step.rows),
        num_actual_tokens=step.tokens,
        max_query_len=max(row.tokens for row in step.rows),
        max_seq_len=longest,
        query_start_loc=step.query_starts,
        query_start_loc_cpu=step.query_starts.cpu(),
        seq_lens=step.seq_lens,
        seq_lens_cpu_upper_bound=step.seq_lens.cpu() + overshoot,
        block_table_tensor=step.table,
    )
    heads = step.kv_heads * step.group, step.kv_heads, step.size
    engine = Engine(common.max_query_len, longest + overshoot, len(step.rows))
    kind = LayerKind(*heads, step.window, compact=step.dtype)
    support = Support(Settings(prefill_chunk_size=workspace), engine, kind)
    rows = range(first_row, len(step.rows))
    call = widened.WidenedCall(HostStep(common, is_draft=is_draft), rows, support)
    exact, tokens = step.exact()[0], slice(step.starts[first_row], step.starts[-1])
    for _layer in range(2):
        out = torch.full_like(step.query, torch.nan)
        call.launch(step.query, step.cache, out, **step.options)
        by_head = (out - exact)[tokens].norm(dim=(0, 2)) / exact[tokens].norm(dim=(0, 2))
        by_row = (out - exact)[tokens].norm(dim=2) / exact[tokens].norm(dim=2)
        assert by_head.max() < 0.005 and by_row.max() < 0.02
        assert out[: tokens.start].isnan().all() and out[tokens.stop :].isnan().all()
    ops.raise_if_faulted()


@pytest.mark.parametrize("seed", range(24))
def test_random_steps(device, seed):
    rng, scale = random.Random(seed), 8 if device == "cuda" else 1
    rows = []
    for _ in range(rng.choice([1, 2, 6])):
        tokens, blocks = rng.randint(1, 40 * scale), rng.choice([0, 0, 9, 30]) * scale
        length = 16 * blocks + tokens + rng.choice([0, 1, rng.randint(1, 300 * scale)])
        rows.append(Row(length, tokens, ((blocks, blocks),)))
    step = Step(
        device,
        [Row(30), *rows, *[Row(0, 0)] * rng.randint(0, 2)],
        COMPACT[seed % 2],
        query_dtype=rng.choice([torch.bfloat16, torch.float16]),
        size=rng.choice([64, 128, 256]),
        window=rng.choice([None, None, 17, 200]),
        sinks=rng.choice([None, torch.bfloat16]),
        softcap=rng.choice([0.0, 5.0]),
        padding=2,
        sharpness=1,
    ).fill()
    workspace, overshoot = rng.choice([None, 128, 400 * scale]), rng.choice([0, 3, 700])
    attend(step, workspace, overshoot, is_draft=rng.random() < 0.3, first_row=1)


@pytest.mark.parametrize("sinks", [None, torch.float32])
@pytest.mark.parametrize("kept", [0, 32])
def test_a_sequence_longer_than_the_workspace(device, sinks, kept, widened_slots, monkeypatch):
    monkeypatch.setattr(widened, "_MOST_KEPT", kept)
    step = Step(device, [Row(700, 30)], COMPACT[0], sinks=sinks, sharpness=1).fill()
    attend(step, workspace=256, overshoot=200)
    assert widened_slots == [30, 256, 256, 158, 0] * 2


def test_a_shared_prefix_is_widened_once(device, widened_slots):
    rows = on_prefix(5, 17, 20, tokens=12)
    attend(Step(device, rows, COMPACT[0], sharpness=1).fill())
    assert widened_slots == [sum(row.length for row in rows) - 4 * 256] * 2


def test_the_workspace_is_bounded_but_holds_a_window_and_its_queries(device):
    engine = Engine(8192, 2**20, 256)
    assert Widening.of(engine, LayerKind(32, 8, 128)).tokens * 4096 == 512 * 2**20
    assert 8192 + 4096 <= Widening.of(engine, LayerKind(32, 8, 128, 4096), 1).tokens < 13000
    assert Widening.of(Engine(512, 1000, 2), LayerKind(32, 8, 128)).tokens == 2048
