"""Runs batches through vLLM's engine in a process of its own, since a platform is set for good."""

import pickle
import sys
from pathlib import Path

from tests.processes import CPU, run_python
from tests.recent_tokens import record_steps
from vllm_kvslice import metrics
from vllm_kvslice.explain import probe
from vllm_kvslice.servers.counters import Counters
from vllm_kvslice.servers.paths import Paths


def generate(folder, engine, batches, environment, explain=False):
    """`batches` maps a name to (prompt, sampling parameters) pairs. Returns replies and paths."""
    job = folder / "job.pickle"
    job.write_bytes(pickle.dumps({"engine": engine, "batches": batches, "explain": explain}))
    output = run_python(["-m", __name__, job], CPU | environment)
    replies = pickle.loads(job.read_bytes())
    return replies, Paths.from_counters(Counters.parse(replies["metrics"]), output)


def _reply(output, steps):
    (choice,) = output.outputs

    def chosen(tokens, rows):
        return rows and [row[token].logprob for token, row in zip(tokens, rows, strict=True)]

    return {
        "tokens": list(choice.token_ids),
        "logprobs": chosen(choice.token_ids, choice.logprobs),
        "prompt_logprobs": chosen(output.prompt_token_ids[1:], (output.prompt_logprobs or [])[1:]),
        "cached": output.num_cached_tokens,
        "steps": next(
            x for r, x in steps.items() if r.request_id.split("-")[0] == output.request_id
        ),
    }


def _main(path):
    from prometheus_client import generate_latest
    from vllm import LLM, SamplingParams
    from vllm.v1.metrics.prometheus import get_prometheus_registry

    job = pickle.loads(path.read_bytes())
    steps = record_steps()
    llm = LLM(**job["engine"], disable_log_stats=False)
    replies, at_start = {}, metrics.read()
    for name, requests in job["batches"].items():
        prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
        parameters = [SamplingParams(**given) for _, given in requests]
        outputs = llm.generate(prompts, parameters, use_tqdm=False)
        replies[name] = [_reply(each, steps) for each in outputs]
    counts = [each.value for each in llm.get_metrics() if each.name == "vllm:num_preemptions"]
    served = generate_latest(get_prometheus_registry()).decode()
    totals = {"preemptions": sum(counts), "at start": at_start, "metrics": served}
    totals["layers"] = [
        [
            1,
            each.num_heads,
            each.num_kv_heads,
            each.head_size,
            each.sliding_window,
            each.backend.name,
        ]
        for each in llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
        if hasattr(each, "impl")
    ]
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    totals["pages"] = [
        (spec.block_size, spec.page_size_bytes)
        for group in scheduler.kv_cache_config.kv_cache_groups
        for spec in getattr(group, "kv_cache_specs", {}).values()
    ]
    if job["explain"]:  # Here, since a process of its own would import vLLM again.
        model, options = job["engine"].pop("model"), job["engine"].items()
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options]
        totals["explained"] = probe.ask(model, flags, None)
    path.write_bytes(pickle.dumps(replies | totals))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
