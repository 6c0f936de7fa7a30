"""The fused norm, RoPE and write, against float64 and against the same steps one by one."""

import pytest
import torch

from tests.ops.writes import DEVICES, same_bytes, sentinel
from vllm_kvslice import ops
from vllm_kvslice.limits import rope_fits
from vllm_kvslice.ops import reference

pytestmark = pytest.mark.parametrize("device", DEVICES)
TOKENS, WRITTEN, EPSILON = 37, 33, 1e-6


class Layer:
    def __init__(self, device, dtype=torch.bfloat16, size=128, rotary=128, neox=True, norm=True):
        torch.manual_seed(0)
        qkv = torch.randn(TOKENS, 12, size, device=device, dtype=dtype) * 3
        self.rows = qkv.split([6, 3, 3], dim=1)
        angles = torch.rand(50, rotary // 2, device=device) * 7
        weights = (torch.rand(2, size, device=device) + 0.5).to(dtype) if norm else (None, None)
        self.rope = {
            "positions": torch.randint(50, (TOKENS,), device=device),
            "cos_sin_cache": torch.cat([angles.cos(), angles.sin()], dim=1).to(dtype),
            "is_neox": neox,
            "q_weight": weights[0],
            "k_weight": weights[1],
            "epsilon": EPSILON,
        }
        self.slots = torch.randperm(64, device=device)[:WRITTEN]
        self.slots[4] = -1
        self.kept = torch.nonzero(self.slots >= 0)[:, 0]
        self.scale = torch.tensor([0.02, 0.03, 0.05], device=device)

    def fused(self, kind="auto", **more):
        """The query, and the keys and values of the kept tokens. Checks every other byte."""
        _, key, _ = self.rows
        stored = key.dtype if kind == "auto" else torch.uint8
        cache = sentinel((4, 16, 3, 2 * key.shape[2]), stored, key.device)
        write = (*cache.chunk(2, dim=-1), self.slots, kind, self.scale, self.scale)
        query = ops.rope_and_cache(*self.rows, *write, **self.rope | more)
        by_slot, blank = cache.flatten(0, 1), sentinel(cache.shape, stored, key.device)
        written = by_slot[self.slots[self.kept]]
        by_slot[self.slots[self.kept]] = blank[0, 0]
        assert same_bytes(cache, blank)
        return query, *written.chunk(2, dim=-1)

    def exact(self):
        """In float64, with RoPE as a complex product."""
        cos, sin = self.rope["cos_sin_cache"][self.rope["positions"], None].double().chunk(2, -1)
        half, results = cos.shape[-1], []
        for x, weight in zip(
            self.rows, (self.rope["q_weight"], self.rope["k_weight"]), strict=False
        ):
            x = x.double()
            if weight is not None:
                x = torch.rms_norm(x, x.shape[-1:], weight.double(), EPSILON)
            pairs = x[..., : 2 * half].unflatten(
                -1, (2, half) if self.rope["is_neox"] else (half, 2)
            )
            a, b = pairs.unbind(-2 if self.rope["is_neox"] else -1)
            turned = torch.complex(a, b) * torch.complex(cos, sin)
            a.copy_(turned.real), b.copy_(turned.imag)
            results.append(x)
        return results[0], results[1][self.kept]


def error(actual, exact):
    return float((actual.double() - exact).norm() / exact.norm())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("neox", [False, True])
@pytest.mark.parametrize(
    ("size", "rotary"), [(128, 128), (64, 16), (96, 96), (256, 64), (512, 512), (80, 20), (4, 4)]
)
def test_is_as_near_float64_as_one_rounding_allows(device, dtype, norm, neox, size, rotary):
    """So no path that rounds to this dtype, stock vLLM's included, can be nearer."""
    assert rope_fits(size, rotary)
    layer = Layer(device, dtype, size, rotary, neox, norm)
    before = [rows.clone() for rows in layer.rows]
    *rotated, values = layer.fused()
    for actual, exact in zip(rotated, layer.exact(), strict=True):
        assert error(actual, exact) <= 1.001 * error(exact.to(dtype), exact)
    assert same_bytes(values, before[2][layer.kept])
    assert all(map(torch.equal, layer.rows, before))


@pytest.mark.parametrize(
    ("kind", "fp8"), [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)]
)
@pytest.mark.parametrize(("size", "rotary"), [(128, 128), (80, 20)])
def test_fp8_with_a_scale_for_each_head(device, kind, fp8, size, rotary):
    layer = Layer(device, size=size, rotary=rotary)
    query, keys, values = layer.fused(kind, q_scale=layer.scale)
    exact_query, exact_keys = layer.exact()
    for actual, exact, scale in (
        (query, exact_query, layer.scale.repeat_interleave(2)[:, None]),
        (keys.view(fp8), exact_keys, layer.scale[:, None]),
    ):
        best = (exact / scale).float().to(actual.dtype)
        assert error(actual.float() * scale, exact) <= 1.001 * error(best.float() * scale, exact)
    assert torch.equal(values, reference.encode(layer.rows[2], kind, layer.scale)[layer.kept])


def test_angles_for_each_token_need_no_positions(device):
    layer = Layer(device)
    looked_up = layer.rope["cos_sin_cache"][layer.rope["positions"]]
    assert all(
        map(torch.equal, layer.fused(positions=None, cos_sin_cache=looked_up), layer.fused())
    )


@pytest.mark.parametrize("position", [50, -1])
def test_a_position_outside_the_table_is_reported(device, position):
    layer = Layer(device)
    layer.rope["positions"][3] = position
    with pytest.raises(RuntimeError, match=f"positions held {position}"):
        layer.fused()
        ops.raise_if_faulted()


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("positions", lambda t: t[1:]),
        ("positions", lambda t: t.float()),
        ("cos_sin_cache", lambda t: t.repeat(1, 2)),
        ("k_weight", lambda t: t[1:]),
    ],
)
def test_a_bad_argument_is_named(device, name, spoil):
    layer = Layer(device)
    with pytest.raises(ValueError, match=f"kvslice: {name} "):
        layer.fused(**{name: spoil(layer.rope[name])})
