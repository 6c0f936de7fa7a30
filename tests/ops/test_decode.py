"""Decode attention against float64, on caches whose every unused byte is NaN."""

import random
from dataclasses import dataclass

import pytest
import torch

from tests.ops.test_arguments import CUDA_KEY, needs_library
from tests.ops.writes import DEVICES
from vllm_kvslice import ops
from vllm_kvslice.formats import FP8_E4M3
from vllm_kvslice.ops.decode import decode_attention
from vllm_kvslice.ops.plan import buffer_ints

FP8 = torch.float8_e4m3fn
DTYPES = [torch.bfloat16, torch.float16, FP8]


@dataclass
class Step:
    device: str
    lengths: list
    dtype: torch.dtype = torch.bfloat16
    kv_heads: int = 2
    group: int = 4
    size: int = 128
    block: int = 16
    window: int | None = None
    head_major: bool = False
    sharpness: float = 2.0

    def __post_init__(self):
        torch.manual_seed(0)
        heads, pages = self.kv_heads * self.group, [-(-n // self.block) for n in self.lengths]
        with torch.device(self.device):
            # A slice of a wider tensor, as in a model that is not fused.
            query = torch.randn(len(pages), heads + 2, self.size) * self.sharpness
            self.query = query.to(self.dtype)[:, :heads]
            shape = (sum(pages) + 1, self.block, self.kv_heads, 2 * self.size)
            cache = torch.full(shape, torch.nan)
            self.table = torch.full((len(pages), max(pages) + 2), -1, dtype=torch.int32)
            self.rows, owned = [], torch.randperm(len(cache))[1:].split(pages)
            for request, length in enumerate(self.lengths):
                tokens = torch.arange(max(length - (self.window or length), 0), length)
                blocks = owned[request][tokens // self.block]
                rows = torch.randn(len(tokens), *shape[2:]).to(self.dtype).float()
                self.table[request, tokens // self.block] = blocks.int()
                cache[blocks, tokens % self.block] = rows
                self.rows.append(rows)
            self.seq_lens = torch.tensor(self.lengths, dtype=torch.int32)
            self.scales = {}
            if self.dtype == FP8:
                self.scales = {f"{n}_scale": torch.rand(self.kv_heads) + 0.5 for n in "qk"}
                self.scales["v_scale"] = torch.tensor(0.3)
        if self.head_major:
            cache = cache.transpose(1, 2).contiguous().transpose(1, 2)
        self.caches = cache.to(self.dtype).chunk(2, dim=-1)
        self.out_dtype = torch.bfloat16 if self.dtype == FP8 else self.dtype

    def run(self):
        out = torch.full_like(self.query, torch.nan, dtype=self.out_dtype)
        decode_attention(
            out, self.query, *self.caches, self.table, self.seq_lens,
            scale=self.size**-0.5, window=self.window, **self.scales,
        )  # fmt: skip
        return out

    def exact(self):
        def scale(name):
            return self.scales.get(name, self.query.new_ones(1, dtype=torch.float32)).view(-1, 1)

        results = []
        for query, rows in zip(self.query.double(), self.rows, strict=True):
            keys, values = rows.double().chunk(2, dim=-1)
            query = query.view(self.kv_heads, self.group, -1)
            keys = keys * scale("k_scale") * scale("q_scale") * self.size**-0.5
            weights = torch.einsum("hgd,khd->hgk", query, keys).softmax(-1)
            results.append(torch.einsum("hgk,khd->hgd", weights, values * scale("v_scale")))
        return torch.stack(results).flatten(1, 2)

    def check(self, out=None):
        """Each head of each request is as near as the exact result, rounded, can be."""
        exact = self.exact()
        error = ((self.run() if out is None else out) - exact).norm(dim=-1)
        rounding = (exact.to(self.out_dtype) - exact).norm(dim=-1)
        assert (error <= rounding + 5e-5 * exact.norm(dim=-1)).all()
        ops.raise_if_faulted()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [64, 128])
def test_it_rounds_once(device, dtype, size):
    Step(device, [1, 0, 15, 16, 17, 320, 2500, 0], dtype, size=size).check()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(40))
def test_random_steps(device, seed):
    rng = random.Random(seed)
    longest = rng.choice([20, 300, 3000]) if device == "cuda" else 50
    requests = rng.choice([1, 2, 5, 31, 32, 33, 70])
    Step(
        device,
        [rng.choice([0, rng.randint(1, 40), rng.randint(1, longest)]) for _ in range(requests)],
        dtype=rng.choice(DTYPES),
        kv_heads=rng.choice([1, 2, 3, 8, 40]),
        group=rng.randint(1, 8),
        size=rng.choice([64, 128]),
        block=rng.choice([16, 48, 64, 256]),
        window=rng.choice([None, None, 1, 17, 700]),
        head_major=rng.random() < 0.5,
        sharpness=rng.choice([0.1, 2, 30]),
    ).check()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("lengths", "kv_heads"),
    [
        ([300_000], 1),
        ([9, 70_000, 500], 8),
        ([5000] * 32, 8),
        ([4096] * 17, 8),  # From here on, the requests are laid end to end.
        ([0, 9000, 1, 1, 0, 3000, 17, 2000, 2500, 1500, 0] * 4, 8),
        ([150_000, 0] + [6000] * 30, 1),
    ],
)
def test_long_contexts(dtype, lengths, kv_heads):
    Step("cuda", lengths, dtype, kv_heads, sharpness=1).check()


@pytest.mark.parametrize("device", DEVICES)
def test_more_requests_than_one_plan_takes(device):
    Step(device, [1 + i % 20 for i in range(2100)], size=64).check()


@pytest.mark.gpu
def test_a_cache_of_more_than_four_gibibytes():
    step = Step("cuda", [700])
    blocks, shape = len(step.caches[0]), (2**18 + 100, 16, 2, 256)
    large = step.query.new_empty(shape)
    large[-blocks:] = torch.cat(step.caches, dim=-1)
    step.caches, step.table = large.chunk(2, dim=-1), step.table + len(large) - blocks
    step.check()


@pytest.mark.gpu
def test_a_graph_follows_the_lengths_that_the_kernel_before_it_wrote():
    step = Step("cuda", [4000, 4000, 4000])
    whole, wanted, table = step.rows, step.seq_lens.clone(), step.table.clone()
    step.check()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.add(table, 0, out=step.table)
        torch.add(wanted, 0, out=step.seq_lens)
        out = step.run()
    for lengths in ([1, 1, 1], [4000, 0, 17], [33, 3999, 900]):
        wanted.copy_(torch.tensor(lengths))
        step.table.fill_(-7), step.seq_lens.fill_(10**9)
        graph.replay()
        step.rows = [rows[:length] for rows, length in zip(whole, lengths, strict=True)]
        step.check(out)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "held"), [("table", 10**6), ("table", -1), ("seq_lens", 10**6), ("seq_lens", -1)]
)
@pytest.mark.usefixtures("leaves_no_fault")
def test_an_index_out_of_range_is_reported(device, name, held):
    step = Step(device, [40, 40])
    getattr(step, name)[1] = held
    with pytest.raises(RuntimeError, match=f"{name} held {held}"):
        step.run().cpu()
        ops.raise_if_faulted()


def arguments():
    step = Step("cpu", [20, 3], FP8)
    return {
        "out": torch.zeros(2, 8, 128, dtype=torch.bfloat16),
        "query": step.query,
        "key_cache": step.caches[0],
        "value_cache": step.caches[1],
        "block_table": step.table,
        "seq_lens": step.seq_lens,
        "scale": 0.1,
        "window": None,
        **step.scales,
    }


def call_op(args):
    decode_attention(**args)


def call_library(args):
    """The library looks at devices last, so CPU tensors reach all of its other checks."""
    table, lengths, window = (args[name] for name in ("block_table", "seq_lens", "window"))
    starts, number = torch.arange(len(table) + 1).int(), FP8_E4M3.number
    plan = torch.empty(buffer_ints(2, 8, 128, share=False), dtype=torch.int32)
    with pytest.raises(ValueError) as planning:
        torch.ops.kvslice.plan_attention.default.redispatch(
            CUDA_KEY, plan, None, lengths, starts, table, 2, 1, 8, 2, 128, 16, number, window, False
        )
    if "must be on" not in str(planning.value):
        raise planning.value
    layer = (args[name] for name in ("query", "key_cache", "value_cache"))
    torch.ops.kvslice.paged_attention.default.redispatch(
        CUDA_KEY, args["out"], None, None, *layer, plan, table, 1, number, window, False,
        args["scale"], None, 0.0, *(args[f"{name}_scale"] for name in "qkv"),
    )  # fmt: skip


@pytest.mark.parametrize("call", [call_op, pytest.param(call_library, marks=needs_library)])
@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("out", lambda t: t[:1]),
        ("query", lambda t: t[0]),
        ("query", lambda t: t.half()),
        ("key_cache", lambda t: t[..., :64]),
        ("key_cache", lambda t: t.view(torch.uint8)),
        ("value_cache", lambda t: t[:1]),
        ("value_cache", lambda t: t.bfloat16()),
        ("block_table", lambda t: t[0]),
        ("block_table", lambda t: t.long()),
        ("seq_lens", lambda t: t[:1]),
        ("seq_lens", lambda t: t.long()),
        ("window", lambda _: 0),
        ("q_scale", lambda t: t.repeat(2)),
        ("v_scale", lambda t: t.half()),
    ],
)
def test_a_bad_argument_is_named(call, name, spoil):
    good = arguments()
    with pytest.raises(ValueError, match=f"^kvslice: {name} (?!must be on)"):
        call(good | {name: spoil(good[name])})
    assert not good["out"].any()


@needs_library
def test_the_kernels_limits_are_named():
    good = arguments()
    caches = ("key_cache", "value_cache")
    heads = {name: good[name].repeat(1, 9, 1) for name in ("out", "query")}
    with pytest.raises(ValueError, match="at most 32 heads for each KV head"):
        call_library(good | heads)
    with pytest.raises(ValueError, match="a size that 16 divides"):
        call_library(good | {name: good[name][:, :8] for name in caches})
    with pytest.raises(ValueError, match="query must be on the same CUDA device"):
        call_library(good)


def test_a_block_table_of_other_requests_is_named():
    good = arguments()
    with pytest.raises(ValueError, match=r"^kvslice: block_table must be"):
        call_op(good | {name: good[name][:1] for name in ("block_table", "seq_lens")})
