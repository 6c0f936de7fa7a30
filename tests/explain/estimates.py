"""These are the models and the traffic on which the estimate is tested."""

import os
from pathlib import Path

import pytest

from vllm_kvslice.backends.cuda.support.verdicts import TITLES
from vllm_kvslice.bench.traffic import Traffic
from vllm_kvslice.bench.workloads import workloads
from vllm_kvslice.explain.estimate import report
from vllm_kvslice.traces import trace
from vllm_kvslice.traces.lines import Request

WORKLOADS = workloads() | Traffic().workloads()


# By cache type: a token's bytes in all layers, a request's bytes of Mamba states, and the block.
DENSE = {"auto": 147_456, "fp8": 73_728, "kvslice_int8": 76_032, "kvslice_k8v4": 57_600}
DENSE = {name: (size, 0, 64) for name, size in DENSE.items()}
WITH_INT4 = DENSE | {"kvslice_int4": (39_168, 17_547_264, 64)}
# The hybrid model was measured with the blocks that vLLM picks by itself.
HYBRID = {"auto": (32_768, 31_457_280, 320), "fp8": (16_384, 28_311_552, 576)}
HYBRID |= {"kvslice_int8": (16_640, 28_753_920, 576)}
HYBRID_WITH_SMALL_BLOCKS = HYBRID | {"kvslice_int8": (16_640, 28_753_920, 320)}
TRACES = {
    "rag": {"requests": 256, "concurrency": 64},
    "chat": {"requests": 56, "concurrency": 16},
    "agents": {"sessions": 4, "turns": 6, "concurrency": 4},
}


def qwen3_4b(gpu="H100", available=True, layer=(), caches=DENSE, cache_dtype="auto", **engine):
    """Return what `kvslice explain` says of it."""
    sizes = {"layer_weights": 3_633_511_936, "layer_weight_bytes": 7_267_023_872, "layers": 36}
    sizes |= {"weight_bytes": 8_044_936_192, "hidden_size": 2560, "vocabulary": 151_936}
    sizes |= {"expert_share": 0, "experts_used": 1, "traits": [], "caches_prefixes": True}
    sizes |= {"cache_bytes": 25 * 2**30, "max_cudagraph_capture_size": 256, "block_size": 64}
    sizes |= {"gpu_memory_utilization": None, "max_model_len": 2**18, "max_num_seqs": 256}
    sizes |= {
        "fp8_share": 0,
        "state_bytes": 0,
        "pipeline_stages": 1,
        "max_num_batched_tokens": 8192,
    }
    sizes |= {"uncounted_memory": [], "has_connector": False, "required_length": None}
    heads = {"count": 36, "query_heads": 32, "kv_heads": 8, "head_size": 128, "window": None}
    paths = {name: {"available": available} for name in TITLES}

    def answer(name, token_bytes, request_bytes, block):
        capacity = {"token_bytes": token_bytes, "request_bytes": request_bytes}
        capacity |= {"block_size": block, "prefix_hit_unit": block}
        kind = {"draft": False, "flash_attention": 4 if name == "fp8" else 3, "cache_dtype": name}
        return {
            "engine": sizes | {"cache_dtype": name, "capacity": capacity} | engine,
            "layers": [heads | kind | {"paths": paths} | dict(layer)],
        }

    answers = {name: answer(name, *capacity) for name, capacity in caches.items()}
    device = {"name": f"NVIDIA {gpu}", "memory": 80 * 2**30}
    return answers[cache_dtype] | {"device": device, "caches": answers}


def qwen3_5_4b(caches=HYBRID):
    layer = {"count": 8, "query_heads": 16, "kv_heads": 4, "head_size": 256}
    sizes = {"layer_weights": 3_570_052_096, "layer_weight_bytes": 7_140_105_728, "layers": 32}
    sizes |= {"vocabulary": 248_320, "state_bytes": 26_345_472}
    return qwen3_4b(layer=layer, caches=caches, **sizes)


def recorded(name, **changes):
    if not (folder := os.environ.get("KVSLICE_TEST_TRACES")):
        pytest.skip("set KVSLICE_TEST_TRACES to a folder with rag, chat and agents.jsonl")
    options = trace.Options(**{"max_output": 1024} | TRACES[name] | changes)
    return trace.load(Path(folder, f"{name}.jsonl"), options)


def as_trace(name):
    work, requests = WORKLOADS[name], []
    prefixes = work.prefix_lengths or (0,)
    for line, (prompt, output) in enumerate(zip(work.prompt_lengths, work.outputs, strict=True)):
        group = line % len(prefixes)
        owners = (~group if start < prefixes[group] else line for start in range(0, prompt, 512))
        ids = [owner * 1000 + index for index, owner in enumerate(owners)]
        blocks = {"samples": work.samples, "block_ids": ids, "block_tokens": 512}
        requests.append(Request(line, None, None, prompt, output, **blocks))
    return trace.Trace(Path(name), trace.Options(work.concurrency), requests)


def traffic(name, **changes):
    """Return a trace or a synthetic workload. The changes apply only to a trace."""
    return recorded(name, **changes) if name in TRACES else as_trace(name)


def with_every_cache(name, gib=25, **changes):
    """Return the estimate for Qwen3-4B on an H200."""
    explained = qwen3_4b("H200", caches=WITH_INT4, cache_bytes=int(gib * 2**30))
    return report.build(explained, traffic(name, **changes))
