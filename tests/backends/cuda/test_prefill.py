"""Sliced prefill on every format, against float64. On the CPU, FlashAttention is a stand-in."""

import random
from types import SimpleNamespace

import pytest
import torch
from vllm.v1.attention.backends import fa_utils

from tests.backends.cuda.steps import flash_attention
from tests.ops.steps import COMPACT, Row, Step, on_prefix
from tests.ops.writes import DEVICES
from vllm_kvslice import formats, ops
from vllm_kvslice.backends.cuda import prefill
from vllm_kvslice.backends.cuda.step import Step as HostStep
from vllm_kvslice.backends.cuda.support.features import Engine, LayerKind
from vllm_kvslice.backends.cuda.support.slicing import Slicing
from vllm_kvslice.backends.cuda.support.verdicts import Support
from vllm_kvslice.settings import Settings

pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(autouse=True)
def gathered_slots(monkeypatch, device):
    """How many slots each call gathered."""
    if device == "cpu":
        monkeypatch.setattr(fa_utils, "flash_attn_varlen_func", flash_attention, raising=False)
        monkeypatch.setattr(prefill, "_flash_version", lambda: 3)
    counts, gather = [], prefill.gather_slots

    def counted(key, value, slots, **others):
        key.fill_(torch.nan), value.fill_(torch.nan)
        counts.append(int((slots >= 0).sum()))
        gather(key, value, slots=slots, **others)

    monkeypatch.setattr(prefill, "gather_slots", counted)
    monkeypatch.setattr("vllm_kvslice.settings._CHUNK_MULTIPLE", 1)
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
    kind = LayerKind(*heads, step.window, format=formats.BY_NAME[str(step.dtype).split(".")[-1]])
    support = Support(Settings(prefill_chunk_size=workspace or 2**17), engine, kind)
    rows = range(first_row, len(step.rows))
    call = prefill.PrefillCall(HostStep(common, is_draft=is_draft), rows, support)
    exact, tokens = step.exact()[0], slice(step.starts[first_row], step.starts[-1])
    for _layer in range(2):
        out = torch.full_like(step.query, torch.nan)
        call.launch(out, step.query, *step.caches, **step.options)
        by_head = (out - exact)[tokens].norm(dim=(0, 2)) / exact[tokens].norm(dim=(0, 2))
        by_row = (out - exact)[tokens].norm(dim=2) / exact[tokens].norm(dim=2)
        assert by_head.max() < 0.005 and by_row.max() < 0.02
        assert out[: tokens.start].isnan().all() and out[tokens.stop :].isnan().all()
    ops.raise_if_faulted()


@pytest.mark.parametrize("seed", range(36))
def test_random_steps(device, seed):
    rng, scale = random.Random(seed), 8 if device == "cuda" else 1
    rows = []
    for _ in range(rng.choice([1, 2, 6])):
        tokens, blocks = rng.randint(1, 40 * scale), rng.choice([0, 0, 9, 30]) * scale
        length = 16 * blocks + tokens + rng.choice([0, 1, rng.randint(1, 300 * scale)])
        rows.append(Row(length, tokens, ((blocks, blocks),)))
    dtype = rng.choice([torch.bfloat16, torch.float16])
    step = Step(
        device,
        [Row(30), *rows, *[Row(0, 0)] * rng.randint(0, 2)],
        [*COMPACT, dtype][seed % 3],
        query_dtype=dtype,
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
def test_a_sequence_longer_than_the_workspace(device, sinks, kept, gathered_slots, monkeypatch):
    monkeypatch.setattr(prefill, "_MAX_KEPT_SLICES", kept)
    step = Step(device, [Row(700, 30)], COMPACT[0], sinks=sinks, sharpness=1).fill()
    attend(step, workspace=256, overshoot=200)
    assert gathered_slots == [30, 256, 256, 158, 0] * 2


def test_a_shared_prefix_is_gathered_once(device, gathered_slots):
    rows = on_prefix(5, 17, 20, tokens=12)
    attend(Step(device, rows, COMPACT[0], sharpness=1).fill())
    assert gathered_slots == [sum(row.length for row in rows) - 4 * 256] * 2


def test_the_workspace_is_bounded_but_holds_a_window_and_its_queries(device):
    def tokens(engine, window=None, chunk_size=None):
        kind = LayerKind(32, 8, 128, window, format=formats.INT8)
        return Slicing.of(Settings(prefill_chunk_size=chunk_size), engine, kind).workspace_tokens

    engine = Engine(8192, 2**20, 256)
    assert tokens(engine) * 4096 == 512 * 2**20
    assert 8192 + 4096 <= tokens(engine, window=4096, chunk_size=1) < 13000
    assert tokens(Engine(512, 1000, 2)) == 2048
