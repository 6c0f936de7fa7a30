"""From the host's decision to a layer's output, on the inputs that break other slicers."""

from collections import Counter, namedtuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.habana_standin import bridge, modules, ops
from tests.slicing.cases import random_qkv
from vllm_kvslice import settings
from vllm_kvslice.backends.hpu.sliced_op import SlicedCall, SlicedOp
from vllm_kvslice.slicing import plan
from vllm_kvslice.slicing.buckets import pad_ladder
from vllm_kvslice.slicing.policy import SlicedPrefill, choose_prefill, resolve
from vllm_kvslice.slicing.reference import reference_attention, worst_head_error
from vllm_kvslice.slicing.unsliced import full_mask

BF16 = modules.ModuleFusedSDPA()


def attend(module, tensors, call, mode="fast", sinks=None):
    rest = () if sinks is None else (None, sinks)
    return SlicedOp(module)(*tensors, call, 0.0, True, None, mode, True, None, "right", *rest)


def host_decision(query, context, *, tokens=1024, block=128, padded=None, buckets=None, **environ):
    variables = {f"VLLM_PROMPT_CTX_BUCKET_{name}": str(value) for name, value in environ.items()}
    chosen = settings.load({"VLLM_BUCKETING_STRATEGY": "pad", **variables})
    ladder = pad_ladder(chosen, block, tokens, max(8192, 2 * context))
    query_len, blocks = padded or ladder.find(query, context)[1:]
    slicing, _ = resolve(chosen, settings.GaudiMode(), tokens)
    shape = (1, query_len, blocks * block)
    return choose_prefill(chosen, slicing, shape, [context], buckets or ladder.buckets, block)


HARD_INPUTS = {
    "a kept fallback bucket": (5, 0, {"padded": (96, 16)}),
    "CTX_BUCKET_MAX=8": (128, 1152, {"MAX": 8, "padded": (192, 64)}),
    "a bucket file": (128, 256, {"padded": (128, 32), "buckets": [(1, 128, 0), (1, 128, 32)]}),
    "CTX_BUCKET_STEP=32": (128, 2176, {"STEP": 32}),
    "CTX_BUCKET_PAD_MAX=0": (128, 1152, {"PAD_MAX": 0}),
    "a long context": (128, 4096, {}),
    "a tile that is all padding": (128, 4224, {"tokens": 2048}),
    "padded past its bucket by data parallelism": (128, 1100, {"padded": (256, 40)}),
    "block size 528": (600, 2700, {"tokens": 2048, "block": 528}),
    "a budget of 512": (500, 1300, {"tokens": 512}),
    "a budget of 1023": (1023, 2046, {"tokens": 1023}),
}


@pytest.mark.parametrize("case", list(HARD_INPUTS))
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_inputs_that_break_other_slicers(case, precision):
    query_len, context, options = HARD_INPUTS[case]
    prefill, lens = host_decision(query_len, context, **options), torch.tensor([context])
    tensors = random_qkv(*prefill[:2], lens=[context], size=64, dtype=torch.bfloat16)
    module = BF16 if precision == "bf16" else modules.PatchedModuleFusedSDPA()

    out = attend(module, tensors, SlicedCall(prefill, lens))

    expected = reference_attention(
        *(modules.quantized(*tensors) if precision == "fp8" else tensors), lens
    )
    assert worst_head_error(out[:, :, :query_len], expected[:, :, :query_len]) <= 0.005
    assert out.isfinite().all()


def test_a_chunked_attention_mask_is_obeyed_in_full():
    """Context 2,048 in spans of 1,024: the query opens a span, and sees only itself."""
    query, key, value = random_qkv(128, 2048, size=64, dtype=torch.bfloat16)
    mask = torch.full((1, 1, 128, 2176), -torch.inf, dtype=torch.bfloat16).triu(2049)
    mask[..., :2048] = -torch.inf
    out = SlicedOp(BF16)(query, key, value, mask, 0.0, False, 0.125, "fast", True, None, "right")
    expected = reference_attention(query, key[:, :, 2048:], value[:, :, 2048:])
    assert worst_head_error(out, expected) <= 0.005


def test_query_8192_on_context_131072():
    prefill, lens = host_decision(8192, 131072, tokens=8192), torch.tensor([131072])
    tensors = random_qkv(*prefill[:2], heads=1, kv_heads=1, size=8, dtype=torch.bfloat16)
    with ops.using() as card:
        out = attend(BF16, tensors, SlicedCall(prefill, lens))
    rows = torch.arange(0, 8192, 128)
    assert worst_head_error(out[:, :, rows], reference_attention(*tensors, rows=rows)) <= 0.005
    assert max(call.mask.numel() for call in card.calls if call.mask) == 1024**2


def small_call(lens=(100, 64), window=None, *, context=128, proven=64, breaks=False):
    prefill = SlicedPrefill(96, context, proven, 64, False, breaks)
    tensors = random_qkv(96, context, lens=lens, dtype=torch.bfloat16)
    return tensors, SlicedCall(prefill, torch.tensor(lens, dtype=torch.int32), window)


FP8_MODULES = {
    "MLA": modules.ModuleFP8FusedSDPA(),
    "INC": modules.PatchedModuleFusedSDPA(),
    "INC with scalar scales": modules.PatchedModuleFusedSDPA(float),
}


@pytest.mark.parametrize("module", list(FP8_MODULES))
@pytest.mark.parametrize("mode", ["fast", "fp32"])
def test_fp8_follows_each_modules_scales(module, mode):
    (tensors, call), sinks = small_call(window=120), torch.tensor([0.0, 2.0, 4.0, 6.0])
    with ops.using() as card:
        out = attend(FP8_MODULES[module], tensors, call, mode, sinks)
    quantized = modules.quantized(*tensors)
    expected = reference_attention(*quantized, call.context_lens, window=120, sinks=sinks)
    assert worst_head_error(out, expected) <= 0.005
    assert {call.dtype for call in card.calls} == {ops.FP8}


@pytest.mark.parametrize("lens", [(250, 193), (40, 256), (0, 64)])
def test_a_window_layer_that_is_handed_only_its_last_blocks(lens):
    (query, key, value), call = small_call(lens, window=70, context=256, proven=min(lens))
    starts = [max(-(-real // 32) - 4, 0) * 32 for real in lens]
    slots = [[*range(start, start + 128), *range(256, 352)] for start in starts]
    trimmed = [torch.stack([x[i][:, s] for i, s in enumerate(slots)]) for x in (key, value)]

    def layer(blocks, block_size):
        return attend(BF16, (query, *trimmed), call.on_last_blocks(blocks, block_size))

    out = torch.compile(layer, fullgraph=True, dynamic=True, backend="eager")(4, 32)

    expected = reference_attention(query, key, value, call.context_lens, window=70)
    assert worst_head_error(out, expected) <= 0.005


def test_a_changed_future_token_leaves_earlier_rows_alone():
    tensors, call = small_call()
    before = attend(BF16, tensors, call)
    tensors[1][:, :, 128 + 80], tensors[2][:, :, 128 + 80] = 50, -1e4
    after = attend(BF16, tensors, call)
    assert torch.equal(before[:, :, :80], after[:, :, :80])
    assert not torch.equal(before[:, :, 80], after[:, :, 80])


def test_a_real_mask_goes_to_the_stock_module_unchanged():
    arguments = (*small_call()[0], torch.zeros(1), 0.0, True, 0.5, "fast", True, None, "right")
    received = []
    assert SlicedOp(lambda *given: received.extend(given) or "stock")(*arguments) == "stock"
    assert all(got is sent for got, sent in zip(received, arguments, strict=True))


@pytest.mark.parametrize("limit", [96 * 224 * 2, 9000, 1])
@pytest.mark.parametrize("sinks", [None, torch.tensor([0.0, 2.0, 4.0, 6.0])])
def test_a_real_mask_that_is_too_large_is_cut_by_rows(monkeypatch, limit, sinks):
    tensors, lens = (
        random_qkv(96, 128, lens=[128, 128], dtype=torch.bfloat16),
        torch.tensor([9, 99]),
    )
    mask = full_mask(tensors[0], 128, lens)
    with ops.using(max_mask_bytes=max(limit, 449)):  # One row takes 448 bytes.
        assert attend(BF16, tensors, mask, sinks=sinks).isnan().all()
        monkeypatch.setattr(plan, "MAX_MASK_BYTES", limit)
        out = attend(BF16, tensors, mask, sinks=sinks)
    assert worst_head_error(out, reference_attention(*tensors, lens, sinks=sinks)) <= 0.005


def test_the_unsliced_step_at_128k_is_two_calls_of_one_shape():
    sizes = []

    def stock(query, key, value, mask, *rest):
        sizes.append((query.shape[2], *mask.shape[2:]))
        return query

    query, key, mask = (
        torch.empty(1, 1, *size, dtype=torch.bfloat16, device="meta")
        for size in [(8192, 128), (131072, 128), (8192, 131072)]
    )
    assert attend(stock, (query, key, key), mask).shape == query.shape
    assert sizes == [(4096, 4096, 131072)] * 2


def test_a_call_measures_as_one_row_so_that_vllm_gaudi_never_cuts_its_query():
    _, call = small_call()
    assert (call.size(-2), call.size(-1), call.element_size()) == (1, 224, 2)


@pytest.mark.parametrize("rest", [("left",), ("right", (64, 0)), ("right", None, None, "new")])
def test_an_argument_that_slicing_would_ignore_is_refused(rest):
    tensors, call = small_call()
    with pytest.raises((TypeError, ValueError)):
        SlicedOp(BF16)(*tensors, call, 0.0, True, None, "fast", True, None, *rest)


def test_keys_that_do_not_fit_the_plan_are_refused():
    (query, key, value), call = small_call()
    with pytest.raises(RuntimeError, match="wrong key length"):
        attend(BF16, (query, key[:, :, 1:], value[:, :, 1:]), call)


@pytest.mark.parametrize("breaks", [False, True])
def test_graph_breaks_fence_each_tile(breaks):
    tensors, call = small_call(breaks=breaks)
    with bridge.installed(lazy=True), ops.using() as card:
        attend(BF16, tensors, call)
    assert card.mark_steps == (2 * len(card.calls) if breaks else 0)


class Watcher(TorchDispatchMode):
    """Counts the elements that are copied out of each storage, and notes every op and size."""

    def __init__(self):
        super().__init__()
        self.copied, self.names, self.largest, self.masks = Counter(), set(), 0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        self.names.add(name)
        if name == "sdpa_recomp_fwd" and args[3] is not None:
            self.masks.append(args[3])
        if name == "clone":
            self.copied[args[0].shape[1]] += args[0].numel()
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
        return result


def test_one_copy_of_k_and_v_no_full_mask_and_no_sync():
    tensors, call = small_call((1500,), context=2048, proven=1024)
    with Watcher() as watcher:
        attend(BF16, tensors, call, sinks=torch.zeros(4))
    assert watcher.copied[2] == tensors[1].numel() + tensors[2].numel()  # those with 2 heads
    assert watcher.largest < 96 * 2048
    assert not watcher.names & {"_local_scalar_dense", "nonzero", "equal", "is_nonzero"}
    assert watcher.masks and all(mask.isfinite().all() for mask in watcher.masks)


Metadata = namedtuple("Metadata", "attn_bias context_lens")


@pytest.mark.parametrize("module", [BF16, FP8_MODULES["INC with scalar scales"]])
def test_it_compiles_whole_once_for_each_plan(module):
    graphs, sinks = [], torch.tensor([0.0, 2.0, 4.0, 6.0])

    def layer(tensors, metadata):
        return attend(module, tensors, SlicedCall(*metadata, window=150), sinks=sinks)

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    # From the second on, the compiler treats the sizes that changed as dynamic.
    for real, context, proven in [(60, 64, 0), (100, 128, 64), (70, 128, 64), (5, 128, 0)]:
        tensors, call = small_call((real,), context=context, proven=proven)
        metadata = Metadata(call.prefill, call.context_lens)
        assert torch.equal(compiled(tensors, metadata), layer(tensors, metadata))
    assert len(graphs) == 3


def test_it_compiles_when_the_number_of_blocks_is_hidden_from_the_compiler():
    """vllm-gaudi marks the block list unbacked for mixture-of-experts models."""
    (query, key, value), call = small_call((100,))
    cache = torch.stack([key, value])[:, 0, :, :128].unflatten(2, (4, 32))
    order = torch.tensor([2, 0, 3, 1])
    cache, blocks = cache[:, :, order], order.argsort()

    def layer(blocks):
        past = cache.index_select(2, blocks).flatten(2, 3)[:, None]
        keys, values = (torch.cat([past[i], x[:, :, 128:]], 2) for i, x in enumerate((key, value)))
        return attend(BF16, (query, keys, values), call)

    torch._dynamo.decorators.mark_unbacked(blocks, 0)
    out = torch.compile(layer, fullgraph=True, backend="aot_eager")(blocks)
    assert torch.equal(out, attend(BF16, (query, key, value), call))
