"""One engine run for engines.py: `python -m tests.gpu.generate SPEC_JSON RESULT_FILE`."""

import json
import sys

import torch
from torch.profiler import ProfilerActivity

from tests.tiny_model import VOCABULARY, random_prompt
from vllm_kvslice import metrics, settings
from vllm_kvslice.explain import layers

NEW_TOKENS = 40
LONG = random_prompt(5000, 0)
# Chunked prefills beside decodes and short prefills; then hits on the first batch's prefix.
BATCHES = [
    [random_prompt(7, 1), LONG, random_prompt(90, 2), random_prompt(1500, 3), random_prompt(33, 4)],
    [random_prompt(60, 5), LONG[:3000] + random_prompt(700, 6), LONG[:4800] + random_prompt(9, 7)],
    [random_prompt(1330, seed) for seed in range(10, 14)],  # These outgrow a small cache.
]


def drop_the_last_head():
    """The fault that the comparisons must be able to see."""
    from vllm_kvslice import ops

    write = ops.reshape_and_cache_flash
    ops.reshape_and_cache_flash = lambda *args: write(
        *(rows[..., :-1, :] for rows in args[:4]), *args[4:]
    )


def count_calls(owner, name):
    """A list that gains an entry with each call: its tokens, if it has scheduled a step."""
    calls, original = [], getattr(owner, name)

    def counted(*args, **kwargs):
        result = original(*args, **kwargs)
        calls.append(getattr(result, "total_num_scheduled_tokens", None))
        return result

    setattr(owner, name, counted)
    return calls


def main(spec, result_file):
    from vllm import LLM, SamplingParams
    from vllm.model_executor.models import registry
    from vllm.v1.core.sched.scheduler import Scheduler

    if spec.pop("broken", False):
        drop_the_last_head()
    preemptions = count_calls(Scheduler, "_preempt_request")
    scheduled = count_calls(Scheduler, "schedule")
    registry._run_in_subprocess = lambda work: work()  # It would import vLLM a second time.
    llm = LLM(**spec)
    at_start = metrics.read()
    print("the engine has started", flush=True)
    params = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=VOCABULARY, detokenize=False
    )
    outputs = []
    activity = ProfilerActivity.CUDA if torch.cuda.is_available() else ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profile:
        for batch in BATCHES:
            outputs += llm.generate(
                [{"prompt_token_ids": p} for p in batch], params, use_tqdm=False
            )
    steps = [step for output in outputs for step in output.outputs[0].logprobs]
    config = llm.llm_engine.vllm_config
    result = {
        "tokens": [list(output.outputs[0].token_ids) for output in outputs],
        "logprobs": torch.tensor([[step[t].logprob for t in range(VOCABULARY)] for step in steps]),
        "kernels": sorted({event.key for event in profile.key_averages()}),
        "cached_tokens": sum(output.num_cached_tokens or 0 for output in outputs),
        "preemptions": len(preemptions),
        "scheduled_tokens": sum(scheduled),
        "metrics at start": at_start,
        "metrics": metrics.read(),
        "layers": layers.describe(config, settings.load()),
        "extensible_cache": bool(getattr(config.cache_config, "enable_extensible_kv_cache", False)),
        "profiled_bytes": llm.collective_rpc(
            lambda worker: getattr(worker, "peak_activation_memory", None)
        )[0],
    }
    torch.save(result, result_file)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), sys.argv[2])
