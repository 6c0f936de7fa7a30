import weakref

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.habana_standin import modules
from vllm_kvslice.backends.hpu.memory import Heads, peak_bytes
from vllm_kvslice.backends.hpu.sliced_op import SlicedCall, SlicedOp
from vllm_kvslice.slicing.policy import SlicedPrefill


class LiveBytes(TorchDispatchMode):
    """The most bytes that the ops' results have held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor):
                self.live[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize(
    ("heads", "sizes"),
    [
        (Heads(16, 2, 128), (8192, 122880, 114688)),
        (Heads(32, 8, 128), (10880, 11008, 8192)),
        (Heads(16, 16, 192), (1024, 32768, 24576)),
    ],
)
def test_the_estimate_is_near_what_a_run_holds(heads, sizes):
    prefill = SlicedPrefill(*sizes, 4096, False, False, 1024)
    with FakeTensorMode(), LiveBytes() as counter:
        shapes = [(sizes[0], heads.query), *[(sizes[0] + sizes[1], heads.kv)] * 2]
        inputs = [
            torch.empty(1, *s, heads.size, dtype=torch.bfloat16).transpose(1, 2) for s in shapes
        ]
        call = SlicedCall(prefill, torch.zeros(1, dtype=torch.int32))
        SlicedOp(modules.ModuleFusedSDPA())(*inputs, call, 0.0, True, None, "fast")
    assert peak_bytes(heads, prefill.plan()) / counter.peak == pytest.approx(1, abs=0.15)
