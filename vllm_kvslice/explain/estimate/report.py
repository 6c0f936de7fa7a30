"""Prices a trace's steps for stock vLLM and for the plugin, and says how far to trust that."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from vllm_kvslice import formats, settings
from vllm_kvslice.backends.cuda.support.features import Engine
from vllm_kvslice.backends.cuda.support.slicing import Slicing
from vllm_kvslice.errors import UserError
from vllm_kvslice.explain.estimate.costs import MEASURED, PLAIN_CACHES, RATES, Kind, Server
from vllm_kvslice.explain.estimate.schedule import Limits, Scheduler, Steps
from vllm_kvslice.explain.gpus import GPUS
from vllm_kvslice.traces.lines import Request
from vllm_kvslice.traces.trace import Trace

Explained = Mapping[str, Any]  # `kvslice explain`'s report
_BYTES_A_TOKEN, _TEXT_BLOCK_TOKENS = 4, 64
_MUCH_WAITING = 0.1
_MOST_COMPARED = 4000  # Each size of cache takes a replay, so others get only this many requests.
_ACTIVATIONS_AND_GRAPHS = 2**31  # about what vLLM keeps back from the cache


def build(explained: Explained, trace: Trace) -> dict[str, Any]:
    """Each speed-up is with every option on, over stock vLLM with a 16-bit cache of equal bytes."""
    gpu, engine = _gpu(explained), explained["engine"]
    has_text = any(each.text for each in trace.requests)
    trace = trace.with_requests([_counted(each) if each.text else each for each in trace.requests])
    _check_lengths(trace, engine["max_model_len"])

    def replay(cache_dtype: str, with_plugin: bool = True) -> _Replay:
        return _Replay(_server(explained, gpu, cache_dtype, with_plugin), gpu)

    cache = engine["cache_dtype"]
    stock, asked = replay("auto", with_plugin=False), replay(cache)
    _run([stock, asked], trace)
    speedup = {cache: stock.seconds / asked.seconds}
    if others := {name: replay(name) for name in _compact_formats(explained) if name != cache}:
        beginning = trace.with_requests(trace.requests[:_MOST_COMPARED])
        _run([beside := replay(cache), *others.values()], beginning)
        speedup |= {n: speedup[cache] * beside.seconds / each.seconds for n, each in others.items()}
    return {
        "estimate": True,
        "file": trace.path.name,
        "requests": len(trace.requests),
        "concurrency": trace.options.concurrency,
        "cache_tokens": asked.limits.cache_tokens,
        "attended_over_read": asked.attended / asked.read if asked.read else 1.0,
        "attention_share": stock.attention / stock.seconds,
        "stock_seconds": stock.seconds,
        "speedup": speedup,
        "caveats": list(_caveats(explained, gpu, has_text, asked.waiting / asked.seconds)),
    }


class _Replay:
    """One server's totals over the trace."""

    def __init__(self, server: Server, gpu: str) -> None:
        self.server, self.limits = server, _limits(server, gpu)
        self.seconds = self.attention = self.waiting = self.attended = self.read = 0.0

    def add(self, steps: Steps) -> None:
        attention, rest, waiting = self.server.seconds(steps)
        self.seconds += attention + rest + waiting
        self.attention += attention
        self.waiting += waiting
        for kind in self.server.kinds:
            keys = steps.keys[kind.window]
            shared = steps.shared_keys if "share" in kind.paths and not kind.window else 0
            self.attended += steps.repeats * kind.count * keys
            self.read += steps.repeats * kind.count * (keys - shared)


def _run(replays: Sequence[_Replay], trace: Trace) -> None:
    """With equal caches, servers take the same steps."""
    windows = {kind.window for kind in replays[0].server.kinds if kind.window}
    for limits in dict.fromkeys(each.limits for each in replays):
        alike = [each for each in replays if each.limits == limits]
        for steps in Scheduler(trace, limits, windows).steps():
            for each in alike:
                each.add(steps)


def _compact_formats(explained: Explained) -> Sequence[str]:
    is_served = all(layer.get("takes_compact") for layer in explained["layers"])
    return list(formats.COMPACT) if is_served else ()


def _gpu(explained: Explained) -> str:
    name = explained["device"]["name"]
    if (gpu := next((gpu for gpu in RATES if gpu in name.replace("-", " ").split()), None)) is None:
        raise UserError(f"there are no rates for {name}: give --gpu {'|'.join(RATES)}")
    if not explained["layers"]:
        raise UserError(f"there is nothing to estimate. {explained['summary']}")
    return gpu


def _counted(request: Request) -> Request:
    """A text's length and blocks go by its bytes: a tokenizer would take minutes on a long log."""
    body = request.text or {}
    parts = [body.get(name) for name in ("tools", "documents", "prompt", "messages")]
    text = json.dumps([part for part in parts if part], ensure_ascii=False)
    data, size = text.encode(errors="surrogatepass"), _TEXT_BLOCK_TOKENS * _BYTES_A_TOKEN
    ids = [hash(request.salt)]
    for start in range(0, len(data), size):
        ids.append(hash((ids[-1], data[start : start + size])))
    tokens = -(-len(data) // _BYTES_A_TOKEN)
    return replace(
        request, prompt_tokens=tokens, block_ids=ids[1:], block_tokens=_TEXT_BLOCK_TOKENS, text=None
    )


def _check_lengths(trace: Trace, limit: int) -> None:
    if (longest := max(trace.requests, key=lambda each: each.length)).length > limit:
        raise UserError(
            f"{trace.where(longest)} has {longest.length:,} tokens, but the server would take "
            f"{limit:,}. Give --max-length {limit} to leave out such requests"
        )


def _server(explained: Explained, gpu: str, cache_dtype: str, with_plugin: bool) -> Server:
    engine = explained["engine"]
    kinds = [
        Kind.of(layer, cache_dtype, with_plugin)
        for layer in explained["layers"]
        if not layer["draft"]
    ]
    sizes = Engine(engine["max_num_batched_tokens"], engine["max_model_len"])
    return Server(engine, kinds, RATES[gpu], Slicing.of(settings.load(), sizes))


def _limits(server: Server, gpu: str) -> Limits:
    engine = server.engine
    usable = GPUS[gpu].memory * (engine["gpu_memory_utilization"] or 1) - _ACTIVATIONS_AND_GRAPHS
    cache_bytes = engine["cache_bytes"] or usable - engine["weight_bytes"]
    if cache_bytes <= 0:
        raise UserError(
            f"{engine['weight_bytes'] / 2**30:,.0f} GiB of weights leave no room for a cache on "
            f"one {gpu}: give the server's --vllm --tensor-parallel-size"
        )
    # A windowed layer frees the blocks behind its window.
    kept: Sequence[Kind] = [kind for kind in server.kinds if not kind.window] or server.kinds
    token_bytes = max(sum(kind.count * kind.key_bytes for kind in kept), 1)
    return Limits(
        engine["max_num_batched_tokens"],
        engine["max_num_seqs"],
        int(cache_bytes // token_bytes),
        engine["caches_prefixes"],
    )


def _caveats(explained: Explained, gpu: str, has_text: bool, idle_share: float) -> Iterator[str]:
    engine, layers, name = explained["engine"], explained["layers"], explained["device"]["name"]
    cache = engine["cache_dtype"]
    is_measured = gpu in MEASURED and not {"PCIe", "NVL"} & set(name.split())
    present = {
        f"the {name}": not is_measured,
        "a sliding window": any(layer["window"] for layer in layers),
        "a backend other than FlashAttention 3": any(
            layer.get("flash_attention") != 3 and "compact" not in layer for layer in layers
        ),
        f"--kv-cache-dtype {cache}": cache not in (*PLAIN_CACHES, *formats.COMPACT),
    }
    if outside := [*engine["traits"], *(text for text, holds in present.items() if holds)]:
        yield f"It has not been compared with measurements for: {', '.join(outside)}."
    if idle_share > _MUCH_WAITING:
        yield f"The GPU would be idle {idle_share:.0%} of the time, so the gain depends on the CPU."
    if _compact_formats(explained):
        yield "Compact caches change the answers: judge that with `kvslice eval --kv-cache-dtype`."
    if has_text:
        yield f"It counts {_BYTES_A_TOKEN} bytes of logged text as a token."
