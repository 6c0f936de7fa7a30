"""Prices a trace's steps for stock vLLM and for the plugin, and says how far to trust that."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from vllm_kvslice import settings
from vllm_kvslice.backends.cuda.support.features import Engine
from vllm_kvslice.backends.cuda.support.slicing import Slicing
from vllm_kvslice.errors import UserError
from vllm_kvslice.explain.estimate.costs import MEASURED, RATES, Kind, Server
from vllm_kvslice.explain.estimate.schedule import Limits, Scheduler
from vllm_kvslice.explain.gpus import GPUS
from vllm_kvslice.tools.trace import Trace
from vllm_kvslice.tools.trace_lines import Request

Explained = Mapping[str, Any]  # `kvslice explain`'s report
_BYTES_A_TOKEN, _TEXT_BLOCK_TOKENS = 4, 64
_MUCH_WAITING = 0.1
_ACTIVATIONS_AND_GRAPHS = 2**31  # about what vLLM keeps back from the cache


def build(explained: Explained, trace: Trace) -> dict[str, Any]:
    """Each speed-up is with every option on, over stock vLLM with a 16-bit cache of equal bytes."""
    gpu, engine = _gpu(explained), explained["engine"]
    has_text = any(each.text for each in trace.requests)
    trace = trace.with_requests([_counted(each) if each.text else each for each in trace.requests])
    _check_lengths(trace, engine["max_model_len"])
    stock = _server(explained, gpu, element_bytes=2, with_plugin=False)
    ours = _server(explained, gpu, engine["cache_element_bytes"], with_plugin=True)
    limits = [_limits(server, gpu) for server in (stock, ours)]
    attention, waiting, total = [0.0, 0.0], [0.0, 0.0], [0.0, 0.0]
    attended = read = 0.0
    for each in dict.fromkeys(limits):  # With equal caches, both take the same steps.
        servers = [(i, server) for i, server in enumerate((stock, ours)) if limits[i] == each]
        windows = {kind.window for kind in ours.kinds if kind.window}
        for steps in Scheduler(trace, each, windows).steps():
            for index, server in servers:
                parts = server.seconds(steps)
                attention[index] += parts[0]
                waiting[index] += parts[2]
                total[index] += sum(parts)
            for kind in ours.kinds if each == limits[1] else ():
                keys = steps.keys[kind.window]
                shared = steps.shared_keys if "share" in kind.paths and not kind.window else 0
                attended += steps.repeats * kind.count * keys
                read += steps.repeats * kind.count * (keys - shared)
    return {
        "estimate": True,
        "file": trace.path.name,
        "requests": len(trace.requests),
        "concurrency": trace.options.concurrency,
        "cache_tokens": limits[1].cache_tokens,
        "attended_over_read": attended / read if read else 1.0,
        "attention_share": attention[0] / total[0],
        "stock_seconds": total[0],
        "speedup": {engine["cache_dtype"]: total[0] / total[1]},
        "caveats": list(_caveats(explained, gpu, has_text, waiting[1] / total[1])),
    }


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


def _server(explained: Explained, gpu: str, element_bytes: int, with_plugin: bool) -> Server:
    engine = explained["engine"]
    kinds = [
        Kind.of(layer, element_bytes, with_plugin)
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
    is_measured = gpu in MEASURED and not {"PCIe", "NVL"} & set(name.split())
    present = {
        f"the {name}": not is_measured,
        "a sliding window": any(layer["window"] for layer in layers),
        "a backend other than FlashAttention 3": any(x.get("flash_attention") != 3 for x in layers),
        "an 8-bit cache": engine["cache_element_bytes"] == 1,
    }
    if outside := [*engine["traits"], *(text for text, holds in present.items() if holds)]:
        yield f"It has not been compared with measurements for: {', '.join(outside)}."
    if idle_share > _MUCH_WAITING:
        yield f"The GPU would be idle {idle_share:.0%} of the time, so the gain depends on the CPU."
    if has_text:
        yield f"It counts {_BYTES_A_TOKEN} bytes of logged text as a token."
