"""vLLM's real cache planning and scheduler under the mocked GPU, with no model to run.

`python -m tests.backends.cuda.paged_engine FILE` replaces the cases in FILE with their results.
"""

import json
import pickle
import random
import sys
from collections import Counter, defaultdict, deque
from itertools import accumulate, pairwise
from pathlib import Path
from unittest import mock

from tests.explain.families import save
from vllm_kvslice import backends
from vllm_kvslice.backends.cuda.adapters import support_of
from vllm_kvslice.bench.traffic import Traffic
from vllm_kvslice.explain import engine, mocked, survey
from vllm_kvslice.explain.gpus import GPUS
from vllm_kvslice.tools.engine_config import configure

CACHE_BYTES = 2**32


def plan(worker, core):
    """Plan as an engine core does that is in another process than its worker."""
    from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
    from vllm.v1.core import kv_cache_planning, kv_cache_utils

    from vllm_kvslice.backends.cuda import capacity

    layers = pickle.loads(pickle.dumps(capacity.layer_configs(worker)))
    resolve_kv_cache_layout(core, [capacity.layouts(worker)], layers.values())
    groups = kv_cache_planning.get_global_kv_cache_groups(core, [layers])
    builder = kv_cache_planning.get_kv_cache_config_builder(core)
    block_bytes = builder.get_kv_cache_config_from_groups(core, groups, 1).kv_cache_tensors[0].size
    pool = builder.get_kv_cache_config_from_groups(core, groups, CACHE_BYTES // block_bytes)
    core.cache_config.num_gpu_blocks = pool.num_blocks
    core.cache_config.block_size = min(group.block_size for group in groups)
    sizes = kv_cache_utils.resolve_kv_cache_block_sizes(pool, core)
    pool.hash_block_size = sizes[1]
    pool.cache_hit_alignment_tokens = kv_cache_utils.resolve_cache_hit_alignment_tokens(
        pool, core, *sizes
    )
    return pool, sizes


def has_sound_views(config, pool):
    """Return whether the pages of a group's layers are aligned, whole and apart in memory."""
    import torch
    from vllm.v1.worker.utils import allocate_kv_cache

    layout = config.cache_config.get_resolved_kv_cache_layout()
    views = allocate_kv_cache(pool, torch.device("meta"), layout)
    for group in pool.kv_cache_groups:
        pages = [views[name][block] for name in group.layer_names for block in (0, 1, -1)]
        spans = sorted((x.storage_offset() * x.itemsize, x.nbytes) for x in pages)
        if any(start % 128 or start + size > end for (start, size), (end, _) in pairwise(spans)):
            return False
        if layout.name.endswith("HNC") and not all(page.is_contiguous() for page in pages):
            return False
    return True


class Memory:
    """This stands for one attention layer's cache and one Mamba layer's.

    Each slot and each state holds a hash of the tokens so far, which every read must find again.
    """

    def __init__(self, scheduler):
        groups = scheduler.kv_cache_config.kv_cache_groups
        is_mamba = ["Mamba" in group.manager_cls.__name__ for group in groups]
        self.mamba, self.attention = is_mamba.index(any(is_mamba)), is_mamba.index(False)
        self.scheduler, self.size = scheduler, groups[self.attention].block_size
        self.unit = groups[self.mamba].block_size
        self.blocks, self.wrong_reads, self.partial_hits = defaultdict(dict), 0, 0

    def run(self, step):
        size, blocks, reads, states = self.size, self.blocks, [], {}
        copies = step.kv_cache_block_copies or ()
        # The GPU makes a step's copies all at once.
        assert {source for source, _ in copies}.isdisjoint(target for _, target in copies)
        for source, target in copies:
            blocks[target] = dict(blocks[source])
        checkpoints = (step.mamba_prefill_checkpoints or {}).get(self.mamba, {})
        for name, count in step.num_scheduled_tokens.items():
            request = self.scheduler.requests[name]
            tables = self.scheduler.kv_cache_manager.get_block_ids(name)
            start, end = request.num_computed_tokens - count, request.num_computed_tokens
            hashes = list(accumulate(request.all_token_ids[:end], lambda *pair: hash(pair)))
            for position, expected in enumerate(hashes):
                block = blocks[tables[self.attention][position // size]]
                if position >= start:
                    block[position % size] = expected
                reads.append((block, position % size, expected))
            if start:
                reads.append(
                    (
                        blocks[tables[self.mamba][(start - 1) // self.unit]],
                        "state",
                        hashes[start - 1],
                    )
                )
            states[tables[self.mamba][(end - 1) // self.unit]] = {"state": hashes[-1]}
            if name in checkpoints:
                offset, number = checkpoints[name]
                states[number] = {"state": hashes[start + offset - 1]}
        self.wrong_reads += sum(block.get(slot) != expected for block, slot, expected in reads)
        self.partial_hits += sum(x.num_computed_tokens % size > 0 for x in step.scheduled_new_reqs)
        blocks.update(states)


def serve(config, pool, sizes, requests, in_flight, checks_memory=False):
    """Return the tokens that the scheduler has computed for these (prompt, output length) pairs."""
    from vllm import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request

    no_grammar = mock.Mock(should_advance=lambda *_, **__: False)
    scheduler = config.scheduler_config.get_scheduler_cls()(config, pool, no_grammar, *sizes)
    kv_cache_utils.init_none_hash(sha256)
    hasher = kv_cache_utils.get_request_block_hasher(sizes[1], sha256)
    waiting, computed, memory = deque(enumerate(requests)), 0, Memory(scheduler)
    while waiting or scheduler.requests:
        while waiting and len(scheduler.requests) < in_flight:
            number, (prompt, length) = waiting.popleft()
            params = SamplingParams(max_tokens=length, ignore_eos=True)
            scheduler.add_request(Request(str(number), prompt, params, None, block_hasher=hasher))
        step = scheduler.schedule()
        computed += step.total_num_scheduled_tokens
        if checks_memory:
            memory.run(step)
        running = [scheduler.requests[name] for name in step.num_scheduled_tokens]
        sampled = [[7] * (x.num_computed_tokens >= x.num_tokens) for x in running]
        names = [request.request_id for request in running]
        scheduler.update_from_output(step, ModelRunnerOutput(names, sampled_token_ids=sampled))
    return {"computed": computed, "wrong": memory.wrong_reads, "partial": memory.partial_hits}


def on_a_prefix(length):
    workload = Traffic().workloads()["system-prompt"]
    prefix = (workload.prefixes(0)[0] * 2)[:length]
    prompts = workload.prompts(0)[:24]
    return [(prefix + prompt[workload.prefix_lengths[0] :], 2) for prompt in prompts], 24


def forest(seed=0):
    """Each prompt leaves an earlier one, or its output, at a random token."""
    generator, requests = random.Random(seed), [([1], 1)]
    for _ in range(80):
        prompt, output = generator.choice(requests[-12:])
        whole = prompt + [7] * output
        shared = whole[: generator.randint(len(whole) // 2, len(whole))]
        own = generator.choices(range(10, 250), k=generator.randint(1, 700))
        requests.append((shared + own, generator.randint(1, 6)))
    return requests, 6


def conversation():
    """Each turn repeats the one before it, with its output."""
    generator, requests, prompt = random.Random(0), [], []
    for _ in range(6):
        prompt = prompt + generator.choices(range(10, 250), k=generator.randint(50, 400))
        requests.append((prompt, generator.randint(100, 500)))
        prompt = prompt + [7] * requests[-1][1]
    return requests, 1


TRAFFIC = {"forest": forest, "conversation": conversation}


def answer(folder, model, flags, loads, environment):
    with mock.patch.dict("os.environ", environment):
        worker, core = (configure(save(model, folder), flags) for _ in range(2))
        target = survey.build(worker)
        survey.build_draft(worker, target)
        notes = survey.settle_cache(worker)
        pool, sizes = plan(worker, core)
        found = engine.describe(worker, target)["capacity"]
        supports = map(support_of, survey.attention_layers(worker))
        found["is_written"] = all(x.verdicts["write"].label in ("", "no_write") for x in supports)
    for load in loads:
        traffic = on_a_prefix(int(load)) if load.isdigit() else TRAFFIC[load]()
        # Older releases leave it to the worker where to save a state within a prefill.
        checks_memory = load == "forest" and backends.vllm_release() >= (0, 36, 0)
        checks_memory &= core.model_config.is_hybrid
        found[load] = serve(core, pool, sizes, *traffic, checks_memory)
    return found | {
        "notes": notes,
        "settled": f"{worker.cache_config.block_size} {worker.cache_config.skip_page_size_padded}",
        "layout": core.cache_config.kv_cache_layout,
        "groups": len(pool.kv_cache_groups),
        "formats": Counter(layer.kv_cache_dtype for layer in survey.attention_layers(worker)),
        "has_sound_views": has_sound_views(core, pool),
    }


if __name__ == "__main__":
    mocked.install(*GPUS["H100"])
    job = Path(sys.argv[1])
    cases = json.loads(job.read_text())
    results = {name: answer(job.with_name(name), *case) for name, case in cases.items()}
    job.write_text(json.dumps(results))
