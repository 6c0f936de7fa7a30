"""This module works out how many tokens the KV cache of one rank holds."""

from collections.abc import Mapping
from typing import Any

from vllm_kvslice import formats

Answer = Mapping[str, Any]  # It has "engine" and "layers", as in `kvslice explain --json`.
_ACTIVATIONS_AND_GRAPHS = 2**31  # vLLM keeps back about this many bytes from the cache.


def cache_format(layer: Mapping[str, Any]) -> formats.CacheFormat:
    """Return a layer's format. Any of vLLM's quantized ones counts as fp8."""
    name = layer["cache_dtype"]
    return formats.BY_NAME.get(name, formats.BFLOAT16 if name == "auto" else formats.FP8_E4M3)


def key_bytes(layer: Mapping[str, Any]) -> int:
    """Return the bytes that one token's keys and values take in a layer's cache."""
    heads = layer["kv_heads"] or layer["query_heads"] or 0
    return heads * cache_format(layer).token_bytes(layer["head_size"] or 0)


def cache_tokens(
    answer: Answer, gpu_bytes: int, reserve: int = _ACTIVATIONS_AND_GRAPHS
) -> tuple[int, int]:
    """Return the cache's size, and what a request's Mamba states and windows take, in tokens."""
    engine, capacity = answer["engine"], answer["engine"]["capacity"]
    stages = engine["pipeline_stages"]  # The engine's sizes are those of all stages together.
    usable = gpu_bytes * (engine["gpu_memory_utilization"] or 1) - reserve
    room = stages * (engine["cache_bytes"] or usable - engine["weight_bytes"] / stages)
    if capacity and capacity["token_bytes"]:
        token, request = capacity["token_bytes"], capacity["request_bytes"]
    else:  # vLLM is too old to measure it, or every layer has a window.
        kept = [layer for layer in answer["layers"] if not layer["window"]] or answer["layers"]
        token, request = sum(layer["count"] * key_bytes(layer) for layer in kept) or 1, 0
    return int(room // token), int(request // token)


def shortage(answer: Answer, gpu_bytes: int, reserve: int = _ACTIVATIONS_AND_GRAPHS) -> str | None:
    """Return why vLLM would stop at start-up for lack of memory, if it would."""
    engine = answer["engine"]
    if not answer["layers"] or engine["uncounted_memory"]:
        return None
    tokens, for_request = cache_tokens(answer, gpu_bytes, reserve)
    if tokens <= 0:
        size = engine["weight_bytes"] / engine["pipeline_stages"] / 2**30
        return (
            f"{size:,.0f} GiB of weights leave no room for a cache on one GPU. "
            "Add --vllm --tensor-parallel-size N, with the server's number of GPUs"
        )
    keeps_every_token = not all(layer["window"] for layer in answer["layers"])
    if keeps_every_token and (engine["required_length"] or 0) > tokens - for_request:
        return (
            f"the cache holds about {tokens:,} tokens, but vLLM needs room for one request of "
            f"{engine['required_length']:,}. Give the server --max-model-len auto"
        )
    return None
