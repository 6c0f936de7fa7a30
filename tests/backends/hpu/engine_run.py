"""Runs the real vllm-gaudi engine over the stand-in. The tests start it as a process of its own.

Usage: python -m tests.backends.hpu.engine_run JOB.json RESULT.json
"""

import json
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import torch

from tests.habana_standin import bridge, ops


def gloo_for_hccl(initialize):
    return lambda *args, **kwargs: initialize(*args, **kwargs | {"backend": "gloo"})


def generate(job):
    from vllm import LLM, SamplingParams

    # vLLM inspects a model in a child process, which would have no stand-in.
    with mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda work: work()):
        llm = LLM(**job["engine"], enforce_eager=True, gpu_memory_utilization=0.1)
    runner = llm.llm_engine.model_executor.driver_worker.worker.model_runner
    options = SamplingParams(temperature=0, max_tokens=job["tokens"], logprobs=20, ignore_eos=True)
    rounds = []
    for prompts in job["rounds"]:
        ops.card.calls.clear()
        ops.card.mark_steps = 0
        prompts = [p if isinstance(p, str) else {"prompt_token_ids": p} for p in prompts]
        outputs = [result.outputs[0] for result in llm.generate(prompts, options, use_tqdm=False)]
        rounds.append(
            {
                "texts": [output.text for output in outputs],
                "logprobs": [
                    [{token: p.logprob for token, p in step.items()} for step in output.logprobs]
                    for output in outputs
                ],
                "tiles": sum(call.statistics for call in ops.card.calls),
                "dtypes": sorted({str(call.dtype) for call in ops.card.calls if call.statistics}),
                "masks": sorted(Counter(call.mask[-2:] for call in ops.card.calls if call.mask)),
                "mark_steps": ops.card.mark_steps,
            }
        )
    return {"backend": runner.attn_backend.__module__, "rounds": rounds}


def main():
    job = json.loads(Path(sys.argv[1]).read_text())
    initialize = gloo_for_hccl(torch.distributed.init_process_group)
    torch._dynamo.register_backend(lambda graph, inputs, **_: graph.forward, name="hpu_backend")
    with (
        bridge.installed(lazy=job.get("lazy", False)),
        ops.using(**job.get("card", {})),
        mock.patch("torch.distributed.init_process_group", initialize),
    ):
        Path(sys.argv[2]).write_text(json.dumps(generate(job)))


if __name__ == "__main__":
    main()
