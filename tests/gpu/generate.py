"""One engine run for engines.py: `python -m tests.gpu.generate SPEC_JSON RESULT_FILE`."""

import json
import sys
from pathlib import Path
from unittest import mock

import torch
from torch.profiler import ProfilerActivity

from tests.gpu import models
from tests.recent_tokens import record_steps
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

# A system prompt, then one of three documents, then a question with 16 samples; then a new forest.
SYSTEM, DOCUMENTS = random_prompt(1100, 20), [random_prompt(700, seed) for seed in (21, 22, 23)]
CROWD = [
    [SYSTEM + DOCUMENTS[i % 3] + random_prompt(20 + 9 * i, 30 + i) for i in range(13)],
    [random_prompt(2500, 50) + random_prompt(30, seed) for seed in (51, 52)],
]

# Under a small budget of tokens, each of these arrives while the earlier ones decode.
TURNS = [[random_prompt(3000, 60) + random_prompt(20 + 7 * i, 61 + i) for i in range(16)]]
# The second batch starts with a prompt that is all in whole blocks, and all cached.
REPEATS = [[LONG[:3008], *BATCHES[0]], [LONG[:3008], *BATCHES[1]]]
TRAFFIC = {None: BATCHES, "crowd": CROWD, "turns": TURNS, "repeats": REPEATS}


def add_sinks():
    """vLLM's own models with sinks are mixtures of experts, which are slow to start."""
    from vllm.model_executor.layers.attention import Attention

    build = Attention.__init__

    def with_sinks(*args, **kwargs):
        build(*args, **kwargs, sinks=models.SINKS.to("cuda", torch.bfloat16))

    Attention.__init__ = with_sinks


def add_an_image():
    """A real one would need a processor, which needs a tokenizer."""
    from vllm.v1.attention.backend import CommonAttentionMetadata

    build = CommonAttentionMetadata.__init__

    def with_an_image(self, *args, **kwargs):
        build(self, *args, **kwargs)
        self.mm_req_doc_ranges = {row: [models.IMAGE] for row in range(self.num_reqs)}

    CommonAttentionMetadata.__init__ = with_an_image


def record_decoding_layers():
    from vllm_kvslice.backends.cuda.decode import DecodeCall

    seen, attend = set(), DecodeCall.attend

    def recorded(self, layer, *tensors):
        seen.add(layer)
        attend(self, layer, *tensors)

    DecodeCall.attend = recorded
    return seen


def flash_4_kernels():
    """How many FlashAttention 4 has compiled so far."""
    interface = sys.modules.get("vllm.vllm_flash_attn.cute.interface")
    return len(interface._flash_attn_fwd.compile_cache.cache) if interface else 0


def drop_the_last_head():
    """The fault that the comparisons must be able to see."""
    from vllm_kvslice import ops

    write = ops.reshape_and_cache_flash
    ops.reshape_and_cache_flash = lambda *args: write(
        *(rows[..., :-1, :] for rows in args[:4]), *args[4:]
    )


def record_calls(owner, name, summary=bool):
    """A list that gains the summary of each call's result."""
    calls, original = [], getattr(owner, name)

    def recorded(*args, **kwargs):
        result = original(*args, **kwargs)
        calls.append(summary(result))
        return result

    setattr(owner, name, recorded)
    return calls


def describe_step(step):
    drafted = sum(map(len, step.scheduled_spec_decode_tokens.values()))
    return list(step.num_scheduled_tokens.values()), drafted


def main(spec, result_file):
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest
    from vllm.model_executor.models import registry
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.sample.ops import topk_topp_sampler

    is_broken = spec.pop("broken", False)
    kind = Path(spec["model"]).name
    if "sinks" in kind:
        add_sinks()
    if spec.get("speculative_config", {}).get("method") in ("draft_model", "eagle"):
        spec["speculative_config"]["model"] = spec["model"]
    if spec.pop("splits_mixed_steps", False):  # These models have too few keys to earn it.
        from vllm_kvslice.backends.cuda import router

        router._MIN_MIXED_BYTES = 1
    traffic = TRAFFIC[spec.pop("traffic", None)]
    preemptions = record_calls(Scheduler, "_preempt_request")
    evictions = record_calls(BlockPool, "_maybe_evict_cached_block")
    scheduled = record_calls(Scheduler, "schedule", describe_step)
    registry._run_in_subprocess = lambda work: work()  # It would import vLLM a second time.
    topk_topp_sampler.HAS_TRITON = False  # No run uses that kernel, which compiles for minutes.
    steps_by_request = record_steps()
    decoding_layers = record_decoding_layers()
    llm = LLM(**spec)
    at_start, compiled_at_start = metrics.read(), flash_4_kernels()
    if is_broken:  # Any earlier, and the self-check would switch our write off.
        drop_the_last_head()
    if "image" in kind:
        add_an_image()
    lora = LoRARequest("lora", 1, f"{spec['model']}/lora") if spec.get("enable_lora") else None
    print("the engine has started", flush=True)
    params = SamplingParams(
        **{"n": 16, "seed": 0} if traffic is CROWD else {"temperature": 0},
        max_tokens=NEW_TOKENS,
        ignore_eos=True,
        logprobs=VOCABULARY,
        detokenize=False,
    )
    outputs, has_lora = [], []
    activity = ProfilerActivity.CUDA if torch.cuda.is_available() else ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profile:
        for batch in traffic:
            prompts = [{"prompt_token_ids": prompt} for prompt in batch]
            # The long prompt comes back once with the LoRA that it had, and once without.
            loras = [lora if index % 2 else None for index in range(len(batch))]
            outputs += llm.generate(prompts, params, lora_request=loras, use_tqdm=False)
            has_lora += [each is not None for each in loras for _ in range(params.n)]
            if "kv_offloading_size" in spec:  # So a later hit can only be a reload.
                assert llm.reset_prefix_cache()
            if "enable_sleep_mode" in spec:
                # vLLM asserts that free memory grew, but the other engines allocate meanwhile.
                with mock.patch("torch.accelerator.get_memory_info", return_value=(1, 1)):
                    llm.sleep()
                llm.wake_up()
    samples = [sample for output in outputs for sample in output.outputs]
    steps = [step for sample in samples for step in sample.logprobs]
    query_lens = [tokens for step, _ in scheduled for tokens in step]
    config = llm.llm_engine.vllm_config
    result = {
        "prompts": [list(output.prompt_token_ids) for output in outputs for _ in output.outputs],
        "has_lora": has_lora,
        "steps": {tuple(request.all_token_ids): x for request, x in steps_by_request.items()},
        "tokens": [list(sample.token_ids) for sample in samples],
        "logprobs": torch.tensor([[step[t].logprob for t in range(VOCABULARY)] for step in steps]),
        "kernels": sorted({event.key for event in profile.key_averages()}),
        "decoding_layers": len(decoding_layers),
        "flash_4_kernels": (compiled_at_start, flash_4_kernels()),
        "cached_tokens": sum(output.num_cached_tokens or 0 for output in outputs),
        "preemptions": len(preemptions),
        "evictions": sum(evictions),
        "scheduled_tokens": sum(query_lens),
        "short_query_tokens": sum(tokens for tokens in query_lens if tokens <= 8),
        "mixed_steps": sum(min(step) == 1 and max(step) > 8 for step, _ in scheduled if step),
        "drafted_tokens": sum(drafted for _, drafted in scheduled),
        "most_requests": max(len(step) for step, _ in scheduled),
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
