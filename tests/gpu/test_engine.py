"""The real engine, compiled and with CUDA graphs, with and without the plugin.

All engines start at once and share the GPU. They also share one compile cache.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.gpu import models
from tests.gpu.generate import BATCHES, NEW_TOKENS

pytestmark = pytest.mark.gpu

STOCK = {"VLLM_KVSLICE_ENABLED": "0"}
PAGED = {"VLLM_KVSLICE_LAYOUT": "paged"}
UNMERGED = {
    "VLLM_KVSLICE_FUSE": "1",
    "VLLM_HPU_FSDPA_SLICE_ENABLED": "1",
    "VLLM_HPU_FSDPA_SLICE_SEQ_LEN_THLD": "1024",
}
FAST = UNMERGED | {"VLLM_HPU_FSDPA_SLICE_CHUNK_SIZE": "2048"}
FP8 = {"kv_cache_dtype": "fp8"}
ENGINE = {
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "max_model_len": 5120,
    "max_num_batched_tokens": 1024,
    "max_num_seqs": 8,
    "max_logprobs": -1,
    "gpu_memory_utilization": 0.02,
    "kv_cache_memory_bytes": 2**29,
    "compilation_config": {
        "cudagraph_capture_sizes": [1, 2, 4, 8, 64],
        # Kernels chosen by timing would differ between engines, and so would their rounding.
        "inductor_compile_config": {"deterministic": True},
    },
}
SMALL_CACHE = {"block_size": 16, "num_gpu_blocks_override": 340}
PROFILED = {
    "kv_cache_memory_bytes": None,
    "gpu_memory_utilization": 0.6,
    "num_gpu_blocks_override": 400,
    "enforce_eager": True,
}
# One graph serves prefills and decodes alike.
FULL_GRAPHS = {"compilation_config": ENGINE["compilation_config"] | {"cudagraph_mode": "FULL"}}

# name: (model, environment, engine arguments)
RUNS = {
    "qwen3 stock": ("qwen3", STOCK, {}),
    "qwen3 flash": ("qwen3", {}, {}),
    "qwen3 broken": ("qwen3", {}, {"broken": True, "enforce_eager": True}),
    "qwen3 paged": ("qwen3", PAGED, {}),
    "qwen3 fast": ("qwen3", FAST, SMALL_CACHE),
    "qwen3-fp8 stock": ("qwen3", STOCK, FP8),
    "qwen3-fp8 flash": ("qwen3", {}, FP8 | {"attention_backend": "CUSTOM"}),
    "qwen3-fp8 paged": ("qwen3", PAGED, FP8),
    "qwen3-fp8 fast": ("qwen3", FAST, FP8),
    "llama stock": ("llama", STOCK, {}),
    "llama fast": ("llama", FAST, SMALL_CACHE),
    "llama unmerged": ("llama", UNMERGED, {}),
    "llama in full graphs": ("llama", UNMERGED, FULL_GRAPHS),
    "window stock": ("window", STOCK, {}),
    "window fast": ("window", FAST, {}),
    "window paged": ("window", PAGED, {}),
    "profiled stock": ("40 heads", STOCK, PROFILED),
    "profiled sliced": ("40 heads", FAST, PROFILED),
    "wide stock": ("40 heads", STOCK, {}),
    "wide paged": ("40 heads", PAGED, {}),
}
# These start once the others have filled the compile cache.
LATER = {
    "qwen3 stock again": RUNS["qwen3 stock"],
    "qwen3 flash again": RUNS["qwen3 flash"],
    "qwen3 fast again": RUNS["qwen3 fast"],
}


class Engines:
    def __init__(self, folder):
        self.folder = folder
        self.models = {name: models.save(name, folder / name) for name in models.MODELS}
        self.logs = {}
        for runs in (RUNS, LATER):
            with ThreadPoolExecutor(os.cpu_count() + 4) as pool:
                self.logs |= dict(zip(runs, pool.map(self.run, runs), strict=True))

    def run(self, name):
        model, variables, arguments = (RUNS | LATER)[name]
        spec = json.dumps(ENGINE | arguments | {"model": str(self.folder / model)})
        environment = os.environ | variables | {
            "VLLM_CACHE_ROOT": str(self.folder / "cache"),
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that every run forms the same batches
            "OMP_NUM_THREADS": "1",
        }  # fmt: skip
        log = self.folder / f"{name}.log"
        with log.open("w") as output:
            subprocess.run(
                [sys.executable, "-m", "tests.gpu.generate", spec, self.folder / f"{name}.pt"],
                cwd=Path(__file__).parents[2],
                env=environment,
                stdout=output,
                stderr=subprocess.STDOUT,
                timeout=900,
            )
        return log.read_text()

    def result(self, name):
        path = self.folder / f"{name}.pt"
        assert path.exists(), self.logs[name][-3000:]
        return torch.load(path)

    def ran(self, name, kernel):
        return any(kernel in each for each in self.result(name)["kernels"])

    def error(self, name):
        """Each request's RMS distance from Transformers' float32 logprobs for the same tokens."""
        result, model = self.result(name), self.models[RUNS[name][0]].cuda()
        prompts = [prompt for batch in BATCHES for prompt in batch]
        with torch.no_grad():
            logits = [
                model(torch.tensor([prompt + tokens[:-1]]).cuda()).logits[0, -NEW_TOKENS:]
                for prompt, tokens in zip(prompts, result["tokens"], strict=True)
            ]
        exact = torch.stack(logits).log_softmax(-1).cpu()
        return (result["logprobs"].view_as(exact) - exact).square().mean((1, 2)).sqrt()

    def is_as_exact_as_stock(self, name):
        ours, stock = self.error(name), self.error(f"{name.split()[0]} stock")
        print(name, ours.mean(), ours.max(), "stock", stock.mean(), stock.max())
        return ours.mean() < 1.2 * stock.mean() and ours.max() < 1.5 * stock.max()

    def are_identical(self, first, second):
        a, b = self.result(first), self.result(second)
        return a["tokens"] == b["tokens"] and torch.equal(a["logprobs"], b["logprobs"])


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    return Engines(tmp_path_factory.mktemp("engines"))


@pytest.mark.parametrize("model", ["qwen3", "qwen3-fp8"])
def test_flash_is_identical_to_stock(engines, model):
    assert engines.are_identical(f"{model} flash", f"{model} stock")
    assert len({tuple(tokens) for tokens in engines.result(f"{model} flash")["tokens"]}) == 12


@pytest.mark.parametrize("name", RUNS)
def test_the_profile_shows_one_writer(engines, name):
    is_stock = name.endswith("stock")
    assert engines.ran(name, "reshape_and_cache") == is_stock
    assert engines.ran(name, "kvslice::") != is_stock
    assert ("kvslice: active on CUDA" in engines.logs[name]) != is_stock


def test_the_comparisons_see_a_dropped_head(engines):
    assert not engines.are_identical("qwen3 broken", "qwen3 stock")
    assert not engines.is_as_exact_as_stock("qwen3 broken")
    assert engines.error("qwen3 broken").mean() > 2 * engines.error("qwen3-fp8 stock").mean()


@pytest.mark.parametrize(
    "name", [name for name in RUNS if not name.endswith(("stock", "flash", "broken"))]
)
def test_logprobs_are_as_near_float32_as_stocks(engines, name):
    assert engines.is_as_exact_as_stock(name)
    if not name.startswith("window"):  # vLLM keeps too little of a windowed prefix to reuse it.
        assert engines.result(name)["cached_tokens"] > 0


@pytest.mark.parametrize("name", [name for name in RUNS if name.endswith("fast")])
def test_the_fast_paths_ran(engines, name):
    assert "the write is fused in 3 of 3 layers" in engines.logs[name]
    assert engines.ran(name, "rope_write") and not engines.ran(name, "write_tokens")
    slices = name != "window fast"
    assert ("first sliced prefill" in engines.logs[name]) == slices
    assert engines.ran(name, "gather_tokens") == engines.ran(name, "merge_rows") == slices
    assert engines.ran(name, "attend_splits") and "attention is in use" in engines.logs[name]


def test_the_default_chunk_size_merges_nothing(engines):
    assert engines.ran("llama unmerged", "gather_tokens")
    assert not engines.ran("llama unmerged", "merge_rows")


def test_graphs_that_serve_prefills_too_hold_vllms_attention(engines):
    assert not engines.ran("llama in full graphs", "attend_splits")
    assert "CUDA graphs that also serve prefills" in engines.logs["llama in full graphs"]


def test_vllms_memory_profiling_counts_the_workspace(engines):
    stock, ours = (
        engines.result(f"profiled {kind}")["profiled_bytes"] for kind in ("stock", "sliced")
    )
    assert ours - stock >= 2 * 2048 * 40 * 128 * 2  # The keys and values of one slice.


@pytest.mark.parametrize("name", ["qwen3 fast", "llama fast"])
def test_a_small_cache_preempted(engines, name):
    assert engines.result(name)["preemptions"] > 0


@pytest.mark.parametrize("name", LATER)
def test_a_shared_compile_cache_gives_each_its_own_graph(engines, name):
    first = name.removesuffix(" again")
    assert "Dynamo bytecode transform" not in engines.logs[name]
    assert engines.are_identical(name, first)
    assert engines.ran(name, "rope_write") == ("fast" in name)
    assert ("fused in 3 of 3" in engines.logs[name]) == ("fast" in name)
