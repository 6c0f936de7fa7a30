"""This module estimates a trace's time with and without the plugin, and lists the caveats."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from vllm_kvslice import backends, formats
from vllm_kvslice.errors import UserError
from vllm_kvslice.explain import memory
from vllm_kvslice.explain.estimate.costs import MEASURED, RATES, Server
from vllm_kvslice.explain.estimate.schedule import Limits, Scheduler
from vllm_kvslice.traces.lines import Request, chained
from vllm_kvslice.traces.trace import Trace

Explained = Mapping[str, Any]  # `kvslice explain`'s report
STOCK_FP8 = "stock_fp8"
STOCK_DEFAULT = "stock vLLM with its default cache"

_PLAIN_CACHES = ("auto", "float16", "bfloat16")
_BYTES_A_TOKEN, _TEXT_BLOCK_TOKENS = 4, 64
_MUCH_WAITING = 0.1
# Each size of cache needs a replay of its own, so the alternatives get only this many requests.
_MOST_COMPARED = 4000


def caches() -> list[str]:
    """Return the cache types with which vLLM must have built the model for an estimate."""
    has_compact = backends.vllm_release() >= backends.COMPACT_VLLM
    return ["auto", "fp8", *(formats.COMPACT if has_compact else ())]


def build(explained: Explained, trace: Trace) -> dict[str, Any]:
    """Estimate each server's speed-up. All have the same memory, and the plugin's options on."""
    gpu, engine = _gpu(explained), explained["engine"]
    has_text = any(each.text for each in trace.requests)
    trace = trace.with_requests([_counted(each) if each.text else each for each in trace.requests])
    if (longest := max(trace.requests, key=lambda each: each.length)).length > (
        limit := engine["max_model_len"]
    ):
        raise UserError(
            f"{trace.where(longest)} has {longest.length:,} tokens, but the server would take "
            f"{limit:,}. Give --max-length {limit} to leave out such requests"
        )
    if error := explained["caches"]["auto"].get("error"):
        raise UserError(f"there is no default cache to compare with: {error}")

    def server(answer: memory.Answer, is_stock: bool = False) -> Server:
        return Server(answer, RATES[gpu], _limits(answer, explained["device"]["memory"]), is_stock)

    cache = engine["cache_dtype"]
    built = {name: each for name, each in explained["caches"].items() if "error" not in each}
    stock, asked = server(built["auto"], is_stock=True), server(explained)
    others = {n: server(built[n]) for n in formats.COMPACT if n in built and n != cache}
    if "fp8" in built:
        others[STOCK_FP8] = server(built["fp8"], is_stock=True)
    # Stock vLLM cannot run on a compact cache, so there the user's flags imply the plugin.
    own = server(explained, is_stock=cache not in formats.COMPACT)
    _run([stock, asked], trace)
    beginning = trace.with_requests(trace.requests[:_MOST_COMPARED])
    _run([sample := server(explained), own, *others.values()], beginning)

    scale = asked.seconds / sample.seconds
    seconds = {cache: asked.seconds} | {name: scale * each.seconds for name, each in others.items()}
    own_seconds = stock.seconds if cache in _PLAIN_CACHES else scale * own.seconds
    own_name = f"{'the plugin' if cache in formats.COMPACT else 'stock vLLM'} with {cache}"
    mean_length = sum(each.length for each in trace.requests) // len(trace.requests)
    return {
        "estimate": True,
        "file": trace.path.name,
        "requests": len(trace.requests),
        "concurrency": trace.options.concurrency,
        "cache_tokens": asked.limits.cache_tokens,
        "mean_length": mean_length,
        "requests_held": {
            each.engine["cache_dtype"]: _requests_held(each, mean_length)
            for each in (stock, asked, *others.values())
        },
        "attended_over_read": asked.attended / asked.read if asked.read else 1.0,
        "attention_share": stock.attention / stock.seconds,
        "stock_seconds": stock.seconds,
        "speedup": {name: stock.seconds / each for name, each in seconds.items()},
        "speedup_over_flags": {name: own_seconds / each for name, each in seconds.items()},
        "baselines": {
            "speedup": STOCK_DEFAULT,
            "speedup_over_flags": STOCK_DEFAULT if cache in _PLAIN_CACHES else own_name,
        },
        "caveats": [
            *_unmeasured(explained, gpu),
            *(f"{doubt}, so the figures are doubtful." for doubt in trace.doubts()),
            *_bottlenecks([stock, asked, *others.values()]),
            *_caveats(explained, has_text),
        ],
    }


def _limits(answer: memory.Answer, gpu_bytes: int) -> Limits:
    engine, capacity = answer["engine"], answer["engine"]["capacity"] or {}
    tokens, for_request = memory.cache_tokens(answer, gpu_bytes)
    if tokens <= 0:
        cause = memory.shortage(answer, gpu_bytes)
        raise UserError(cause or f"the estimate cannot count {engine['uncounted_memory'][0]}")
    return Limits(
        engine["max_num_batched_tokens"],
        engine["max_num_seqs"],
        tokens,
        engine["caches_prefixes"],
        for_request,
        capacity.get("block_size", engine["block_size"]),
        capacity.get("prefix_hit_unit", engine["block_size"]),
    )


def _run(servers: Iterable[Server], trace: Trace) -> None:
    """Schedule the trace once for all servers that have the same limits."""
    by_limits = defaultdict(list)
    for server in servers:
        by_limits[server.limits].append(server)
    for limits, alike in by_limits.items():
        for steps in Scheduler(trace, limits, _windows(alike[0])).steps():
            for server in alike:
                server.add(steps)


def _windows(server: Server) -> set[int]:
    return {kind.window for kind in server.kinds if kind.window}


def _requests_held(server: Server, length: int) -> int:
    """Return how many requests of this length fit in the cache, if they share nothing."""
    limits = server.limits
    return limits.cache_tokens // (length + limits.extra_room(length, _windows(server)))


def _gpu(explained: Explained) -> str:
    name = explained["device"]["name"]
    if (gpu := next((gpu for gpu in RATES if gpu in name.replace("-", " ").split()), None)) is None:
        raise UserError(f"there are no rates for {name}: give --gpu {'|'.join(RATES)}")
    if not explained["layers"]:
        raise UserError(f"there is nothing to estimate. {explained['summary']}")
    return gpu


def _counted(request: Request) -> Request:
    """Derive a text's length and blocks from its bytes, since a tokenizer would take minutes."""
    body = request.text or {}
    parts = [body.get(name) for name in ("tools", "documents", "prompt", "messages")]
    text = json.dumps([part for part in parts if part], ensure_ascii=False)
    data, size = text.encode(errors="surrogatepass"), _TEXT_BLOCK_TOKENS * _BYTES_A_TOKEN
    ids = chained((data[start : start + size] for start in range(0, len(data), size)), request.salt)
    tokens = -(-len(data) // _BYTES_A_TOKEN)
    return replace(
        request, prompt_tokens=tokens, block_ids=ids, block_tokens=_TEXT_BLOCK_TOKENS, text=None
    )


def _unmeasured(explained: Explained, gpu: str) -> Iterator[str]:
    engine, layers, name = explained["engine"], explained["layers"], explained["device"]["name"]
    cache = engine["cache_dtype"]
    present = {
        f"the {name}": gpu not in MEASURED or bool({"PCIe", "NVL"} & set(name.split())),
        "a sliding window": any(layer["window"] for layer in layers),
        "a backend other than FlashAttention 3": any(
            layer.get("flash_attention") != 3 for layer in explained["caches"]["auto"]["layers"]
        ),
        f"the plugin with --kv-cache-dtype {cache}": cache
        not in (*_PLAIN_CACHES, *formats.COMPACT),
    }
    if outside := [*engine["traits"], *(text for text, holds in present.items() if holds)]:
        yield f"The estimate is fitted to one dense model, and less sure for: {', '.join(outside)}."


def _bottlenecks(servers: Sequence[Server]) -> Iterator[str]:
    """Name the caches with which the CPU would limit the server, or vLLM would preempt."""

    def names(found: Iterable[Server]) -> str:
        return " or ".join(dict.fromkeys(each.engine["cache_dtype"] for each in found))

    if idle := names(each for each in servers if each.waiting > _MUCH_WAITING * each.seconds):
        yield (
            f"With --kv-cache-dtype {idle}, the GPU would be idle over {_MUCH_WAITING:.0%} of the "
            "time, so the gain depends on the CPU."
        )
    if full := names(each for each in servers if each.overflows):
        yield (
            f"With --kv-cache-dtype {full}, the outputs would outgrow the cache. The estimate "
            "leaves out preemption, so a smaller format may gain more."
        )


def _caveats(explained: Explained, has_text: bool) -> Iterator[str]:
    engine = explained["engine"]
    if engine["has_connector"]:
        yield (
            "KV offloading and connectors can restore evicted prefixes, which the estimate "
            "computes again. A smaller format may then gain much less."
        )
    if uncounted := engine["uncounted_memory"]:
        yield f"The cache's size is doubtful, because this is not counted: {', '.join(uncounted)}."
    refused = defaultdict(list)
    for name, answer in explained["caches"].items():
        if error := answer.get("error"):
            refused[error.partition("cannot be served because ")[2] or error].append(name)
    for cause, names in refused.items():
        yield f"There is no figure for {' or '.join(names)}: {cause.rstrip('.')}."
    if any("error" not in each for name, each in explained["caches"].items() if name != "auto"):
        yield "Smaller formats change the answers: judge that with `kvslice eval --kv-cache-dtype`."
    if has_text:
        yield f"The estimate counts {_BYTES_A_TOKEN} bytes of logged text as a token."
