"""The kept views of a cache never go stale, and never keep it in memory."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from vllm_kvslice import formats
from vllm_kvslice.backends.cuda.views import keys_and_values

pytestmark = pytest.mark.vllm
halves = partial(keys_and_values, formats.BFLOAT16)


def cache(blocks=3, heads=2):
    return torch.randn(blocks, heads, 16, 2 * 8).bfloat16()


def are_halves_of(views, kv_cache):
    return torch.equal(torch.cat(views, -1), kv_cache.transpose(1, 2))


def test_each_cache_keeps_its_own_views():
    first, second = cache(), cache()
    kept = halves(first)
    assert are_halves_of(halves(second), second) and halves(first) is kept
    first += 1
    assert are_halves_of(kept, first)


@pytest.mark.parametrize(
    "change",
    [
        lambda old: cache(),
        lambda old: old[:2],
        lambda old: old.transpose(2, 3),
        lambda old: old.view(torch.float16),
    ],
    ids=["memory", "shape", "strides", "dtype"],
)
def test_a_cache_that_is_rebound_in_place_gets_new_views(change):
    kv_cache = cache()
    halves(kv_cache)
    kv_cache.data = change(kv_cache.data)
    assert are_halves_of(halves(kv_cache), kv_cache)


@pytest.mark.parametrize("mode", [nullcontext, torch.inference_mode])
def test_a_cache_that_vllm_drops_is_freed(mode):
    with mode():
        kv_cache = cache()
        memory = StorageWeakRef(kv_cache.untyped_storage())
        halves(kv_cache)
    del kv_cache
    assert memory.expired()


def test_a_single_kv_head_gets_an_aligned_stride():
    kv_cache = cache(heads=1).as_strided((3, 1, 16, 16), (256, 1, 16, 1))
    assert all(view.stride(2) % 8 == 0 for view in halves(kv_cache))
    assert are_halves_of(halves(kv_cache), kv_cache)
