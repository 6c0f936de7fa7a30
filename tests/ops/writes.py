"""Builds cache writes inside one sentinel-filled buffer, so that a stray byte anywhere shows."""

import math
import random
from dataclasses import dataclass

import pytest
import torch

from vllm_kvslice import ops
from vllm_kvslice.ops import reference
from vllm_kvslice.ops.write import format_for

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
LAYOUTS = ["flash", "paged", "interleaved"]
SENTINEL = 0xA5


def sentinel(shape, dtype, device):
    size = math.prod(shape) * dtype.itemsize
    return torch.full((size,), SENTINEL, dtype=torch.uint8, device=device).view(dtype).view(shape)


def same_bytes(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def cache_shapes(layout, blocks, block_size, heads, size, value_size, dtype):
    x = 16 // dtype.itemsize
    if layout == "flash":
        return (blocks, block_size, heads, size), (blocks, block_size, heads, value_size)
    keys = (blocks, heads, size // x, block_size, x)
    if layout == "paged":
        return keys, (blocks, heads, value_size, block_size)
    return keys, (blocks, heads, block_size // x, value_size, x)


def write(layout, *args, module=ops):
    if module is reference:
        args = (*args[:5], format_for(args[5], args[0].dtype), *args[6:])
    if layout == "flash":
        module.reshape_and_cache_flash(*args)
    else:
        module.reshape_and_cache(*args, layout == "interleaved")


def read_slot(layout, key_cache, value_cache, slot):
    """One slot's keys and values as [H, D] views, straight from the layouts' definitions."""
    block, n = divmod(slot, key_cache.shape[1 if layout == "flash" else 3])
    if layout == "flash":
        return key_cache[block, n], value_cache[block, n]
    x = key_cache.shape[4]
    values = (
        value_cache[block, :, :, n]
        if layout == "paged"
        else value_cache[block, :, n // x, :, n % x]
    )
    return key_cache[block, :, :, n], values


def expect_by_loop(layout, key_cache, value_cache, keys, values, slots):
    for token, slot in enumerate(slots):
        if slot >= 0:
            key, value = read_slot(layout, key_cache, value_cache, slot)
            key.copy_(keys[token].view(key.shape))
            value.copy_(values[token])


@dataclass
class Placement:
    """Where a tensor lies in a flat buffer, in elements."""

    shape: tuple
    strides: list
    start: int
    stop: int

    def view(self, buffer):
        return buffer.as_strided(self.shape, self.strides, self.start)


def place(rng, shape, start, x, tidy):
    """Random gaps and order of axes. A tidy tensor keeps what 16-byte accesses need."""
    order = list(range(len(shape)))
    if tidy:
        order = [*rng.sample(order[:2], 2), *order[2:]]
    elif rng.random() < 0.3:
        rng.shuffle(order)
    gaps = (0, 0, x, 2 * x) if tidy else (0, 0, 1, 2, 3, x)
    start = -(-start // x) * x + rng.choice(gaps)
    strides, extent = [0] * len(shape), 1 if tidy else rng.choice((1, 1, 1, 2))
    for axis in reversed(order):
        strides[axis] = extent
        extent = extent * shape[axis] + (rng.choice(gaps) if axis < 2 or not tidy else 0)
    return Placement(tuple(shape), strides, start, start + extent)


def random_slots(rng, tokens, blocks, block_size):
    """Scattered, or in runs that start anywhere; some padding; no slot twice."""
    pattern = rng.choice(("scatter", "run", "runs", "reversed"))
    if pattern == "scatter":
        slots = rng.sample(range(blocks * block_size), tokens)
    else:
        order = rng.sample(range(blocks), blocks)
        slots = [block * block_size + n for block in order for n in range(block_size)]
        while pattern == "runs" and len(slots) > tokens + block_size and rng.random() < 0.9:
            cut = rng.randrange(tokens + 1)
            del slots[cut : cut + rng.randrange(1, block_size + 1)]
        start = rng.randrange(len(slots) - tokens + 1)
        slots = slots[start : start + tokens][:: -1 if pattern == "reversed" else 1]
    share = rng.choice((0, 0, 0.1, 0.9))
    return [rng.choice((-1, -7)) if rng.random() < share else slot for slot in slots]


class RandomWrite:
    def __init__(self, seed, device, max_elements, crowded=False):
        """`crowded` makes the largest write, aligned, into a paged cache that it nearly fills."""
        rng = random.Random(seed)
        torch.manual_seed(seed)
        self.layout = rng.choice(LAYOUTS[crowded:])
        dtype = rng.choice((torch.float16, torch.bfloat16, torch.float32))
        self.kind = rng.choice(("auto", "auto", "fp8", "fp8_e4m3", "fp8_e5m2"))
        self.stored = dtype if self.kind == "auto" else torch.uint8
        x = 16 // self.stored.itemsize
        tidy = [crowded or rng.random() < 0.88 for _ in range(4)]

        def head_size(must_pack):
            if must_pack or crowded or rng.random() < 0.85:
                return rng.choice((x, 16, 32, 48, 64, 80, 128, 192, 576))
            return rng.choice((1, 3, 20, 46, 72, 130))

        heads, size = rng.choice((1, 2, 3, 5, 8, 33, 40)), head_size(self.layout != "flash")
        value_size = size if rng.random() < 0.7 else head_size(False)
        sizes = (16, 16, 32, 48, 128, x) + (() if self.layout == "interleaved" else (1, 5, 8))
        block_size = rng.choice(sizes)
        most = min(max(max_elements // (heads * max(size, value_size)), 1), 3000)
        tokens = rng.choice((min(rng.randrange(20), most), rng.randint(1, most), most))
        if crowded:
            heads, block_size = rng.choice((33, 65)), rng.choice((16, 48, 128))
            size = value_size = max(size, 80)
            tokens = max(max_elements // (heads * size), 400)
        blocks = (tokens // block_size + 1) * rng.choice((1, 2, 6)) + 1

        def rows(head_size, tidy):
            at = place(rng, (tokens + rng.choice((0, 0, 3)), heads, head_size), 0, 8, tidy)
            return at.view((torch.randn(at.stop, device=device) * 30).to(dtype))

        def scale():
            return torch.rand(rng.choice(((), (1,), (heads,))), device=device) * 0.5 + 0.01

        self.key, self.value = rows(size, tidy[0]), rows(value_size, tidy[1])
        self.scales = scale(), scale()
        self.slot_list = random_slots(rng, tokens, blocks, block_size)
        slots = torch.tensor(self.slot_list, dtype=rng.choice((torch.int64, torch.int32)))
        step = rng.choice((1, 1, 2))
        self.slots = slots.to(device).repeat_interleave(step)[::step]
        shapes = cache_shapes(self.layout, blocks, block_size, heads, size, value_size, self.stored)
        self.keys_at = place(rng, shapes[0], 64, x, tidy[2])
        self.values_at = place(rng, shapes[1], self.keys_at.stop, x, tidy[3])
        # Random bytes, not one value: a kernel that puts back the wrong old bytes must show too.
        size = (self.values_at.stop + 64) * self.stored.itemsize
        self.before = torch.randint(256, (size,), dtype=torch.uint8, device=device)

    def caches(self, memory):
        return [at.view(memory.view(self.stored)) for at in (self.keys_at, self.values_at)]

    def result(self, module):
        memory = self.before.clone()
        args = (self.key, self.value, *self.caches(memory), self.slots, self.kind, *self.scales)
        write(self.layout, *args, module=module)
        return memory

    def result_by_loop(self):
        memory = self.before.clone()
        keys = reference.encode(self.key, self.kind, self.scales[0]).contiguous()
        values = reference.encode(self.value, self.kind, self.scales[1])
        expect_by_loop(self.layout, *self.caches(memory), keys, values, self.slot_list)
        return memory
