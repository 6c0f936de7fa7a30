"""Runs the real vllm-gaudi engine over the stand-in. `test_engine` starts it as its own process.

Usage: python -m tests.backends.hpu.engine_run JOB.json RESULT.json
"""

import json
import random
import sys
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from tests.backends.hpu import mended, scripted
from tests.habana_standin import bridge, modules, ops
from vllm_kvslice import metrics
from vllm_kvslice.slicing import plan

RUNNER = "vllm_gaudi.v1.worker.hpu_model_runner"


def attention_layers(runner):
    layers = runner.vllm_config.compilation_config.static_forward_context.values()
    return [layer for layer in layers if hasattr(layer, "impl")]


def as_inc(runner):
    """INC itself needs a card. This puts its kind of module where it would."""
    import_module("vllm_gaudi.extension.ops").USING_INC = True
    for layer in attention_layers(runner):
        layer.impl.fused_scaled_dot_product_attention = modules.PatchedModuleFusedSDPA()


def as_chunked(runner):
    """Llama 4 needs the card's expert ops. This marks a layer as vllm-gaudi marks that model's."""
    runner.model_has_chunked_attention = True
    runner.model_config.hf_config.text_config = SimpleNamespace(attention_chunk_size=1024)
    attention_layers(runner)[0].impl.is_chunked_attention = True


def as_gemma4(runner):
    """vllm-gaudi hands that model's windowed layers only a context's last blocks."""
    runner._get_model_type = lambda: "gemma4"


def without_experts(runner):
    """gpt-oss's need the card's expert ops. The tests give Transformers' none either."""
    for layer in runner.model.model.layers:
        layer.mlp.forward = torch.zeros_like


ALTERATIONS = {
    "inc": as_inc,
    "chunked": as_chunked,
    "gemma4": as_gemma4,
    "no experts": without_experts,
}


def with_an_image():
    """Later releases add a field for Gemma 4, from which the window mask opens an image's block.

    Here the whole of the last step is one image.
    """
    module, image = import_module(RUNNER), SimpleNamespace(tokens=0)
    runner, processor = module.HPUModelRunner, module.HPUAttentionMetadataProcessor
    form, build = runner._form_prefill_batch, processor._set_attn_bias_for_sliding_window

    def form_batch(self, contents):
        image.tokens = sum(map(len, contents.token_ids)) % 1024
        batch = form(self, contents)
        for metadata in batch.attn_metadata:
            metadata.image_seg_ids = torch.ones(image.tokens) if image.tokens else None
        return batch

    def build_mask(self, metadata, batch_size, query_len, *rest):
        metadata = build(self, metadata, batch_size, query_len, *rest)
        metadata.window_attn_bias[..., -query_len:][..., : image.tokens, : image.tokens] = 0
        return metadata

    runner._form_prefill_batch, processor._set_attn_bias_for_sliding_window = form_batch, build_mask


def with_a_caller_that(touches):
    """Later releases' prompt attention may do something with the mask before it calls the op."""
    module = import_module("vllm_gaudi.extension.ops")
    attend = module._fsdpa_prompt_attention

    def changed(*, attn_bias=None, **rest):
        return attend(attn_bias=None if attn_bias is None else touches(attn_bias), **rest)

    module._fsdpa_prompt_attention = changed


def measures(mask):
    assert mask.size(-2) * mask.size(-1) * mask.element_size() < 2**31
    return mask


LATER_RELEASES = {
    "image": with_an_image,
    "measures the mask": lambda: with_a_caller_that(measures),
    "copies the mask": lambda: with_a_caller_that(lambda mask: mask.contiguous()),
    **mended.RELEASES,
}


def compiling_as_on_a_card():
    runner_class = import_module(RUNNER).HPUModelRunner
    maybe_compile = mock.patch(f"{RUNNER}.is_fake_hpu", lambda: False)(runner_class._maybe_compile)
    return mock.patch.object(runner_class, "_maybe_compile", maybe_compile)


def start(job):
    from vllm import LLM
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    import_module("vllm_gaudi.models.deepseek_v2")  # the one part of its model plugin that we need
    for change in job.get("later", ()):
        LATER_RELEASES[change]()

    def alter(runner):
        runner.mem_margin = 0  # Warm-up asks for it, and a fake device is never profiled.
        for change in job.get("alter", ()):
            ALTERATIONS[change](runner)
        if "scripts" in job:
            scripted.watch(runner)

    with (
        # vLLM inspects a model in a child process, which would have no stand-in.
        mock.patch("vllm.model_executor.models.registry._run_in_subprocess", lambda work: work()),
        mock.patch(f"{RUNNER}.apply_model_specific_patches", alter),
        compiling_as_on_a_card(),
    ):
        eager = not (job.get("lazy") or job.get("compile"))
        llm = LLM(**job["engine"], enforce_eager=eager, gpu_memory_utilization=0.1)
    runner = llm.llm_engine.model_executor.driver_worker.worker.model_runner
    if job.get("recycled_cache"):
        stale = job.get("stale", torch.nan)
        pool = llm.llm_engine.engine_core.engine_core.scheduler.kv_cache_manager.block_pool
        blocks = pool.get_new_blocks(pool.get_num_free_blocks())
        pool.free_blocks(random.Random(0).sample(blocks, len(blocks)))
        with torch.inference_mode():
            for keys, values, *_ in runner.kv_caches:
                keys.fill_(stale), values.fill_(stale)
    return llm, runner


class MaskCounter(TorchFunctionMode):
    """vllm-gaudi joins each Q x KV mask, used or not, from a context's part and a query's."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.concat and args[0][0].dtype == torch.bool:
            self.count += 1
        return func(*args, **(kwargs or {}))


def take_calls():
    """What reached the kernel since the last time."""
    calls, ops.card.calls = ops.card.calls, []
    tiles = [call for call in calls if call.statistics]
    return {
        "tiles": sorted({str(tile) for tile in tiles}),
        "unmasked_tiles": sum(tile.mask is None for tile in tiles),
        "full_masks": sorted({c.mask[-2:] for c in calls if c.mask and not c.statistics}),
    }


def generate(job):
    from vllm import SamplingParams

    llm, runner = start(job)
    if "scripts" in job:
        return scripted.follow(llm, runner, job)
    result = {"backend": runner.attn_backend.__module__, "start": take_calls(), "rounds": []}
    options = SamplingParams(temperature=0, max_tokens=job["tokens"], logprobs=20, ignore_eos=True)
    for prompts in job["rounds"]:
        prompts = [p if isinstance(p, str) else {"prompt_token_ids": p} for p in prompts]
        masks = MaskCounter()
        with nullcontext() if job.get("compile") else masks:
            outputs = [done.outputs[0] for done in llm.generate(prompts, options, use_tqdm=False)]
        steps = [step for output in outputs for step in output.logprobs]
        result["rounds"].append(
            {
                "texts": [output.text for output in outputs],
                "logprobs": [{token: p.logprob for token, p in step.items()} for step in steps],
                "tokens": [list(output.token_ids) for output in outputs],
                "masks_built": masks.count,
                **take_calls(),
            }
        )
    counted = metrics.read()[metrics.ATTENTION_TOKENS]
    result["counted"] = {labels["reason"] or labels["path"]: n for labels, n in counted if n}
    return result


def main():
    job = json.loads(Path(sys.argv[1]).read_text())
    initialize = torch.distributed.init_process_group

    def with_gloo(*args, **kwargs):
        return initialize(*args, **kwargs | {"backend": "gloo"})

    torch._dynamo.register_backend(scripted.count_graph, name="hpu_backend")
    with (
        bridge.installed(lazy=job.get("lazy", False)),
        ops.using(**job.get("card", {})),
        mock.patch("torch.distributed.init_process_group", with_gloo),
        mock.patch.object(plan, "MAX_MASK_BYTES", job.get("cut_at", plan.MAX_MASK_BYTES)),
    ):
        Path(sys.argv[2]).write_text(json.dumps(generate(job)))


if __name__ == "__main__":
    main()
