"""Decode steps over a forest of prefixes, on caches whose every unused byte is NaN."""

import random
from dataclasses import dataclass
from itertools import accumulate, count
from typing import NamedTuple

import torch

from vllm_kvslice import formats, ops
from vllm_kvslice.ops import compact

FP8 = torch.float8_e4m3fn
DTYPES = [torch.bfloat16, torch.float16, FP8]
# `kvslice_int4` is written in another way, and has its steps in int4_steps.py.
COMPACT = [name for name, each in formats.COMPACT.items() if not each.recent_tokens]
COMPACT_HEAD_SIZES = formats.INT8.head_sizes
NULL_BLOCK, STALE_BLOCK = 0, 1


class Row(NamedTuple):
    length: int
    tokens: int = 1
    path: tuple = ()  # (name, blocks) of each prefix that it begins with, outermost first


@dataclass
class Step:
    device: str
    rows: list
    dtype: torch.dtype | str = torch.bfloat16
    query_dtype: torch.dtype | None = None
    kv_heads: int = 2
    group: int = 4
    size: int = 128
    block: int = 16
    window: int | None = None
    sinks: torch.dtype | None = None
    softcap: float = 0.0
    share: bool = True
    padding: int = 0  # tokens that belong to no request
    head_major: bool = False
    sharpness: float = 2.0
    magnitudes: object = None  # the keys and values [n, H, 2D] -> the same, scaled

    def __post_init__(self):
        torch.manual_seed(0)
        self.starts = [0, *accumulate(row.tokens for row in self.rows)]
        self.tokens = self.starts[-1] + self.padding
        self.query_dtype = self.query_dtype or (torch.bfloat16 if self.is_compact else self.dtype)
        self.out_dtype = torch.bfloat16 if self.query_dtype == FP8 else self.query_dtype
        table, blocks = self._block_table()
        with torch.device(self.device):
            order = torch.cat([torch.arange(2), torch.randperm(blocks - 2) + 2])
            self.table = order[torch.tensor(table)].int()
            self.seq_lens = torch.tensor([row.length for row in self.rows], dtype=torch.int32)
            self.query_starts = torch.tensor(self.starts, dtype=torch.int32)
            self.cache_blocks = blocks

    @property
    def is_compact(self):
        return self.dtype in formats.COMPACT

    def _block_table(self):
        """Freed blocks all point to the null block, and stale entries to one other block."""
        fresh, named, table = count(2), {}, []
        width = max(-(-row.length // self.block) for row in self.rows) + 2
        for row in self.rows:
            entries = []
            for name, blocks in row.path:
                if name not in named:
                    named[name] = [next(fresh) for _ in range(blocks)]
                entries += named[name]
            used, freed = -(-row.length // self.block), self.keys(row).start // self.block
            entries = entries[:used] + [next(fresh) for _ in range(used - len(entries))]
            table.append([NULL_BLOCK] * freed + entries[freed:] + [STALE_BLOCK] * (width - used))
        return table, next(fresh)

    def keys(self, row, token=None):
        """The keys that one of a row's tokens sees, or that any does."""
        first, last = (0, row.tokens - 1) if token is None else (token, token)
        stop = row.length - row.tokens + 1
        start = max(stop + first - self.window, 0) if self.window else 0
        return range(start, max(stop + last, start))

    def slots(self, request, keys):
        places = torch.arange(keys.start, keys.stop, device=self.device)
        return self.table[request, places // self.block].long() * self.block + places % self.block

    def fill(self):
        heads = self.kv_heads * self.group
        with torch.device(self.device):
            # A slice of a wider tensor, as in a model that is not fused.
            query = torch.randn(self.tokens, heads + 2, self.size) * self.sharpness
            self.query = query.to(self.query_dtype)[:, :heads]
            cache = torch.full(
                (self.cache_blocks * self.block, self.kv_heads, 2 * self.size), torch.nan
            )
            rows = [(r, row) for r, row in enumerate(self.rows) if row.tokens]
            used = torch.cat(
                [torch.arange(0), *(self.slots(r, self.keys(row)) for r, row in rows)]
            ).unique()
            cache[used] = torch.randn(len(used), *cache.shape[1:])
            if self.magnitudes:
                cache[used] = self.magnitudes(cache[used])
            self.options = {"scale": self.size**-0.5, "softcap": self.softcap}
            if self.dtype == FP8:
                self.options |= {
                    "k_scale": torch.rand(self.kv_heads) + 0.5,
                    "v_scale": torch.tensor(0.3),
                }
            if self.query_dtype == FP8:
                self.options["q_scale"] = torch.rand(self.kv_heads) + 0.5
            if self.sinks:
                self.options["sinks"] = (torch.randn(heads) * 4).to(self.sinks)
        if self.is_compact:
            sizes = self.cache_blocks, self.block, self.kv_heads, self.size
            self.cache = compact.zeros(self.dtype, *sizes, device=self.device).fill_(0xFF)
            self.encode(cache, used)
            return self
        cache = cache.unflatten(0, (-1, self.block))
        if self.head_major:
            cache = cache.transpose(1, 2).contiguous().transpose(1, 2)
        self.cache = cache.to(self.dtype)
        return self

    def encode(self, dense, used):
        compact.write(formats.COMPACT[self.dtype], *dense[used].chunk(2, -1), self.cache, used)

    def plan(self, **changes):
        sizes = {
            "tokens": self.tokens,
            "max_query_len": max(1, *(row.tokens for row in self.rows)),
            "query_heads": self.kv_heads * self.group,
            "kv_heads": self.kv_heads,
            "head_size": self.size,
            "block_size": self.block,
            "cache_dtype": self.dtype,
            "window": self.window,
            "share": self.share,
        }
        return ops.plan_attention(self.table, self.seq_lens, self.query_starts, **sizes | changes)

    @property
    def caches(self):
        return [self.cache] * 2 if self.is_compact else self.cache.chunk(2, dim=-1)

    def run(self, **changes):
        out = torch.full_like(self.query, torch.nan, dtype=self.out_dtype)
        lse = torch.full(out.shape[:2], torch.nan, device=self.device)
        plan = self.plan(**changes)
        ops.paged_attention(out, self.query, *self.caches, plan, lse=lse, **self.options)
        return out, lse

    def read(self, slots):
        if self.is_compact:
            return torch.cat(
                compact.read(formats.COMPACT[self.dtype], self.cache, slots, self.size), -1
            )
        return self.cache[slots // self.block, slots % self.block]

    def cached(self, request, keys):
        return self.read(self.slots(request, keys))

    def exact(self):
        """Attention by its definition, one request at a time, in float64."""
        q_scale, k_scale, v_scale = (
            self.options[name].view(-1, 1) if name in self.options else 1
            for name in ("q_scale", "k_scale", "v_scale")
        )
        queries = self.query.double().unflatten(1, (self.kv_heads, -1))
        sinks = queries.new_full(queries.shape[:3], -torch.inf)
        if self.sinks:
            sinks[:] = self.options["sinks"].view(self.kv_heads, -1)
        out, lse = torch.zeros_like(queries), sinks.clone()
        for request, row in enumerate(self.rows):
            span, tokens = self.keys(row), slice(*self.starts[request : request + 2])
            if not (span and row.tokens):
                continue
            keys, values = self.cached(request, span).double().chunk(2, -1)
            scores = torch.einsum("thgd,khd->thgk", queries[tokens], keys * k_scale * q_scale)
            scores *= self.options["scale"]
            if self.softcap:
                scores = self.softcap * torch.tanh(scores / self.softcap)
            for token in range(row.tokens):
                seen = self.keys(row, token)
                scores[token, ..., : seen.start - span.start] = -torch.inf
                scores[token, ..., seen.stop - span.start :] = -torch.inf
            lse[tokens] = torch.logaddexp(scores.logsumexp(-1), sinks[tokens])
            weights = (scores - lse[tokens, ..., None].nan_to_num(neginf=0)).exp()
            out[tokens] = torch.einsum("thgk,khd->thgd", weights, values * v_scale)
        return out.flatten(1, 2), lse.flatten(1)

    def error_limit(self):
        """Return the relative error that one head of one token may have.

        On a compact cache, the kernel also rounds the rotated query to float16 or to 15 bits. That
        moves a logit by about 0.0002 times the logits' deviation, which is `sharpness`.
        """
        if self.out_dtype != torch.float16:
            return 0.005
        return 0.001 + (0.0007 * self.sharpness if self.is_compact else 0)

    def rounding(self):
        """Return the error [tokens, 1] that each token may have besides, from an 8-bit query."""
        return torch.zeros(self.tokens, 1, device=self.device)

    def check(self, result=None, tokens=slice(None), floor=1e-6):
        """Every head of every token is as near as rounding its weights and its result allows."""
        (out, lse), (exact, exact_lse) = result or self.run(), self.exact()
        error, rounding = (out - exact)[tokens].norm(dim=-1), self.rounding()[tokens]
        size, limit = exact[tokens].norm(dim=-1), self.error_limit() + rounding
        worst = max(((error - floor) / size / limit)[size > 0].flatten().tolist(), default=0)
        print(f"\n{self.out_dtype} on {self.dtype}: the worst error is {worst:.2f} of its limit")
        assert (error <= limit * size + floor).all()
        atol = 2**-9 * self.sharpness if self.is_compact else 1e-4
        lse, exact_lse = lse[tokens], exact_lse[tokens].float()
        nearest = exact_lse.clamp(lse - 2 * rounding, lse + 2 * rounding)
        torch.testing.assert_close(nearest, exact_lse, rtol=2e-5, atol=atol)
        ops.raise_if_faulted()


def random_forest(rng: random.Random, requests, block, most_blocks, most_tokens):
    """Nested prefixes in any order. Some rows share nothing, end inside a prefix, or pad."""
    paths = [()]
    for name in range(rng.choice([1, 3, 12])):
        paths.append((*rng.choice(paths), (name, rng.randint(1, most_blocks))))
    rows = []
    for _ in range(requests):
        path, tokens = rng.choice(paths), rng.randint(1, most_tokens)
        shared = block * sum(blocks for _, blocks in path)
        own = rng.choice([0, 1, tokens, rng.randint(1, 3 * block), rng.randint(1, 300)])
        length = rng.randint(0, shared) if rng.random() < 0.1 else shared + own
        rows.append(Row(0, rng.randint(0, 1)) if rng.random() < 0.1 else Row(length, tokens, path))
    return rows


def on_prefix(requests, blocks, own, tokens=1, name="prefix", block=16):
    """Requests on one prefix, with `own` to `own` + 40 keys of their own."""
    path = ((name, blocks),)
    return [Row(blocks * block + own + 7 * i % 41, tokens, path) for i in range(requests)]
