"""Every public op compiles into one graph and passes `opcheck`, on the CPU and on CUDA."""

import re

import pytest
import torch
from torch._dynamo.testing import AotEagerAndRecordGraphs, CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.ops.test_arguments import needs_library
from tests.ops.writes import DEVICES, same_bytes
from vllm_kvslice import formats, ops
from vllm_kvslice.ops import compact
from vllm_kvslice.ops.decode import decode_attention
from vllm_kvslice.ops.slices import gather_cache, gather_slots, merge_attention

pytestmark = pytest.mark.vllm  # These also run under the oldest torch.


def tensors(device, name, tokens=3):
    """Each of the requests has one new token, and they all share their first block."""
    torch.manual_seed(0)
    with torch.device(device):
        shapes = {"query": 4, "out": 4, "key": 2, "value": 2}
        made = {k: torch.randn(tokens, heads, 64).bfloat16() for k, heads in shapes.items()}
        if name in formats.COMPACT:
            made["cache"] = compact.zeros(name, 9, formats.COMPACT[name].tile_tokens, 2, 64)
        else:
            made["cache"] = torch.randn(9, 16, 2, 128).bfloat16()
        order = torch.arange(tokens + 1, dtype=torch.int32)
        return made | {
            "paged_keys": torch.zeros(9, 2, 8, 16, 8, dtype=torch.bfloat16),
            "paged_values": torch.zeros(9, 2, 64, 16, dtype=torch.bfloat16),
            "table": torch.stack([order[1:] * 0, order[1:]], dim=1),
            "lengths": order[1:] + 16,
            "starts": order,
            "slots": order[1:].long() * 16,
            "angles": torch.rand(tokens, 64).bfloat16(),
            "lse": torch.zeros(tokens, 4),
            "counts": torch.zeros(2, dtype=torch.int64),
            "one": torch.ones(1),
            "recent": torch.randn(9, 64, 2, 128).bfloat16(),
        }


def caches(t, name):
    return (t["cache"], t["cache"]) if name in formats.COMPACT else t["cache"].chunk(2, dim=-1)


def plan(t, name):
    return ops.plan_attention(
        t["table"], t["lengths"], t["starts"], tokens=t["query"].shape[0], max_query_len=1,
        query_heads=4, kv_heads=2, head_size=64, block_size=16, key_counts=t["counts"],
        cache_dtype=name if name in formats.COMPACT else torch.bfloat16,
    )  # fmt: skip


def attend(t, name, planned):
    ops.paged_attention(t["out"], t["query"], *caches(t, name), planned, scale=0.1, lse=t["lse"])


def layer(t, name):
    write = t["key"], t["value"], *caches(t, name), t["slots"], name, t["one"], t["one"]
    ops.reshape_and_cache_flash(*write)
    rope = {"positions": None, "cos_sin_cache": t["angles"], "is_neox": True}
    query = ops.rope_and_cache(t["query"], *write, **rope)
    attend(t | {"query": query}, name, plan(t, name))
    gather_slots(t["key"], t["value"], *caches(t, name), t["slots"], formats.BY_NAME[name])


def int4_layer(t, name):
    """The first request completes its second tile, and the others have begun their third."""
    recent, tokens = t["recent"].chunk(2, dim=-1), t["query"].shape[0]
    table = torch.cat([t["table"], t["table"][:, 1:]], dim=1)
    step = t["lengths"] + 111, t["starts"]
    write = t["slots"] * 4, "auto", t["one"], t["one"]
    ops.reshape_and_cache_flash(t["key"], t["value"], *recent, *write)
    own = {"key": t["key"], "value": t["value"]}
    ops.encode_tiles(t["cache"], *recent, table, table, *step, tokens=tokens, **own)
    planned = ops.plan_attention(
        table, *step, tokens=tokens, max_query_len=1, query_heads=4, kv_heads=2, head_size=64,
        block_size=64, cache_dtype=name, recent_table=table, recent_block_size=64,
    )  # fmt: skip
    ops.paged_attention(t["out"], t["query"], *caches(t, name), planned, scale=0.1, recent=recent)
    gather_slots(t["key"], t["value"], *caches(t, name), t["slots"] + 48, formats.INT4)


def other_ops(t, name):
    rows, write = (t["key"], t["value"]), (t["slots"], name, t["one"], t["one"])
    ops.reshape_and_cache(*rows, t["paged_keys"], t["paged_values"], *write)
    decode_attention(t["out"], t["query"], *caches(t, name), t["table"], t["lengths"], scale=0.1)
    gather_cache(*rows, *caches(t, name), t["table"][0], t["key"].shape[0] + 10)
    out, lse = t["out"][None], t["lse"][None]
    lse.copy_(merge_attention(out, out, lse, t["query"][None], lse + 1))


CASES = pytest.mark.parametrize(
    ("call", "name"),
    [
        (layer, "bfloat16"),
        (layer, "kvslice_k8v4"),
        (int4_layer, "kvslice_int4"),
        (other_ops, "bfloat16"),
    ],
)


@pytest.fixture(autouse=True)
def forgets_compiled_code():
    torch.compiler.reset()


@CASES
@pytest.mark.parametrize("device", DEVICES)
def test_one_graph_gives_the_eager_result_for_any_batch(device, call, name):
    backend = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(call, fullgraph=True, backend=backend)
    for tokens in (3, 5, 7):
        found, expected = tensors(device, name, tokens), tensors(device, name, tokens)
        compiled(found, name), call(expected, name)
        assert [key for key in found if not same_bytes(found[key], expected[key])] == []
    assert backend.frame_count == 2  # The second batch makes the sizes dynamic.


@pytest.mark.parametrize("device", DEVICES)
def test_a_plan_passes_between_eager_and_compiled_code(device):
    options = {"fullgraph": True, "backend": "inductor" if device == "cuda" else "aot_eager"}
    first, second, expected = (tensors(device, "bfloat16") for _ in range(3))
    attend(first, "bfloat16", torch.compile(plan, **options)(first, "bfloat16"))
    planned = plan(second, "bfloat16")
    planned.workspace = torch.empty(planned.workspace_floats, device=device)
    torch.compile(attend, **options)(second, "bfloat16", planned)
    attend(expected, "bfloat16", plan(expected, "bfloat16"))
    assert torch.equal(first["out"], expected["out"])
    assert torch.equal(second["out"], expected["out"])


def traced_ops(function, *args):
    """Return the calls to our ops that remain in a function's compiled graph."""
    backend = AotEagerAndRecordGraphs()
    torch.compile(function, fullgraph=True, backend=backend)(*args)
    (graph,) = backend.fw_graphs
    return re.findall(r"torch\.ops\.kvslice\.(\w+)", graph.code)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests compile real CUDA tensors")
def test_cuda_tensors_compile_without_a_gpu():
    def on_cuda(t):
        return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cuda")

    real = tensors("cpu", "kvslice_int8")
    with FakeTensorMode(allow_non_fake_inputs=True):
        found = traced_ops(layer, tree_map_only(torch.Tensor, on_cuda, real), "kvslice_int8")
    assert found[2:4] == ["plan_attention", "paged_attention"]


@needs_library
def test_the_check_for_faults_stays_in_the_graph():
    def checked(x):
        ops.raise_if_faulted()
        return x + 1

    assert traced_ops(checked, torch.ones(1)) == ["raise_if_faulted"]


class Recorder(TorchDispatchMode):
    """Keeps the arguments with which each of our ops was called."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "kvslice":
            self.calls[op] = args
        return op(*args, **kwargs or {})


@CASES
@pytest.mark.parametrize("device", DEVICES)
def test_opcheck(device, call, name):
    with Recorder() as recorder:
        call(tensors(device, name), name)
    assert len(recorder.calls) == 5
    for op, args in recorder.calls.items():
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}
