"""Makes the engine of `engine_run` follow scripts, and records its logprobs at every position.

Each prompt is the start of a script, and each sampled or drafted token is the script's next. So
one pass of Transformers over a script judges every prefill and decode. Script i holds only tokens
that leave i when divided by the number of scripts.
"""

import sys
from collections import defaultdict

import torch
from torch.overrides import TorchFunctionMode

READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__int__", "__float__"}
READS |= {"__index__", "__iter__"}
graphs = []
signatures = []


def count_graph(graph, inputs, **_):
    """In place of Intel's torch.compile backend."""
    graphs.append(graph)
    return graph.forward


def watch(runner):
    """Note what an HPU graph is keyed by: each tensor's shape, and each other value."""
    execute = runner._execute_model_generic
    trim = sys.modules[type(runner).__module__].trim_attn_metadata

    def noting(tokens, positions, metadata, *args, **kwargs):
        fields = sorted(trim(metadata)._asdict().items())
        given = [(name, getattr(v, "shape", v)) for name, v in fields if v is not None]
        signatures.append(str((tokens.shape, given)))
        return execute(tokens, positions, metadata, *args, **kwargs)

    runner._execute_model_generic = noting


class Reads(TorchFunctionMode):
    """Where the plugin reads a tensor's values. The block table is the one that is on the host."""

    def __init__(self, runner):
        super().__init__()
        self.found, create = set(), runner._create_decode_input_data

        def noting_the_table(count, scheduled, starts, table, *args, **kwargs):
            self.table = table.untyped_storage()  # A dummy step for another rank has its own.
            return create(count, scheduled, starts, table, *args, **kwargs)

        self.table = runner.input_batch.block_table[0].get_cpu_tensor().untyped_storage()
        runner._create_decode_input_data = noting_the_table

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in READS:
            frame = sys._getframe(1)
            while "/torch/" in frame.f_code.co_filename:
                frame = frame.f_back
            is_table = args[0].untyped_storage().data_ptr() == self.table.data_ptr()
            if frame.f_globals["__name__"].startswith("vllm_kvslice") and not is_table:
                self.found.add(f"{frame.f_code.co_name}: {func.__name__}")
        return func(*args, **(kwargs or {}))


def pad_as_for_a_busier_rank(runner):
    """The other rank has longer prompts and more blocks, and always a decode to keep in step."""
    asked = []

    def padding(size):
        caller = sys._getframe(1).f_code.co_name
        asked.append(caller)
        if caller == "_form_prefill_batch":  # the batch, the query, then the context's blocks
            return (2, 0, 128)[asked.count(caller) % 3]
        return {"_extract_prefill_batch_contents": 1, "get_habana_paged_attn_buffers": 5}.get(
            caller, 3
        )

    runner.get_dp_padding = padding
    return asked


def draft_from(scripts, runner):
    """In place of the n-gram drafter. A batch's drafts differ in length."""

    def propose(sampled):
        batch, drafts = runner.input_batch, []
        for i, tokens in enumerate(sampled):
            length = int(batch.num_tokens_no_spec[i])
            script = scripts[batch.token_ids_cpu[i, 0] % len(scripts)]
            drafts.append(script[length : length + 3 - i % 2] if tokens else [])
        return drafts

    runner.propose_ngram_draft_token_ids = propose


def follow(llm, runner, job):
    from vllm import SamplingParams

    scripts, records = torch.tensor(job["scripts"]), defaultdict(list)
    warmed, warm_graphs, batches = set(signatures), len(graphs), set()
    execute, head = runner._execute_model_generic, runner.get_model().compute_logits
    signatures.clear()

    def recording(tokens, positions, metadata, wanted, *args, **kwargs):
        states, *others, logits = execute(tokens, positions, metadata, wanted, *args, **kwargs)
        at, script = positions.flatten().long(), tokens.flatten() % len(scripts)
        real = (scripts[script, at] == tokens.flatten()) & (at > 0)  # not padding
        blocks = metadata.slot_mapping.flatten() // metadata.block_size
        real &= (blocks > 0) & (blocks != runner._PAD_BLOCK_ID)  # nor a dummy for another rank
        kind = "decode"
        if metadata.is_prompt:
            kind = "context prefill" if metadata.context_lens_tensor.any() else "first prefill"
        batches.add((kind, len(tokens)))
        rows = head(states.flatten(0, -2)[real]).float().log_softmax(-1)
        records[kind].append((script[real], at[real], rows))
        following = scripts[script, at + 1][wanted].unsqueeze(1)
        return states, *others, torch.zeros_like(logits).scatter_(1, following, 50.0)

    runner._execute_model_generic = recording
    asked = pad_as_for_a_busier_rank(runner) if job.get("busier_rank") else []
    if runner.speculative_config and runner.speculative_config.method == "ngram":
        draft_from(job["scripts"], runner)
    options = SamplingParams(temperature=0, max_tokens=job["tokens"], ignore_eos=True)
    reads = Reads(runner)
    for prompts in job["rounds"]:
        prompts = [{"prompt_token_ids": job["scripts"][i][:length]} for i, length in prompts]
        if job.get("compile"):  # Another mode would have Dynamo trace everything again.
            llm.generate(prompts, options, use_tqdm=False)
        else:
            with reads:
                llm.generate(prompts, options, use_tqdm=False)
    joined = {
        kind: [torch.cat(x) for x in zip(*rows, strict=True)] for kind, rows in records.items()
    }
    torch.save(joined, job["records"])
    return {
        "cold": sorted(set(signatures) - warmed),
        "cold_graphs": [g.code for g in graphs[warm_graphs:]],
        "graphs": warm_graphs,
        "batches": sorted(batches),
        "reads": sorted(reads.found),
        "asked": sorted(set(asked)),
        "contiguous": runner.use_contiguous_pa,
    }
