"""`vllm serve` with every option on, under a few thousand mixed requests.

Half of them share a prefix, and some are cancelled.
"""

import http.client
import json
import random
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.gpu import models
from tests.gpu.runs import FAST, STOCK
from tests.tiny_model import random_prompt
from vllm_kvslice import metrics
from vllm_kvslice.servers import server

pytestmark = pytest.mark.gpu

ARGUMENTS = [
    "--dtype=bfloat16",
    "--skip-tokenizer-init",
    "--max-model-len=6144",
    "--max-num-batched-tokens=2048",
    "--max-num-seqs=32",
    "--gpu-memory-utilization=0.02",
    "--kv-cache-memory-bytes=200M",
    "--max-cudagraph-capture-size=64",
    "--worker-extension-cls=tests.gpu.test_serve.Memory",
]
ROUNDS, REQUESTS = 5, 1000


class Memory:
    def memory(self):
        import psutil

        held = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        return [*held, psutil.Process().memory_info().rss]


def request(running, seed):
    """Returns whether it was left to finish."""
    rng = random.Random(seed)
    length = rng.choice((rng.randint(1, 60), rng.randint(1, 600), rng.randint(1000, 5800)))
    prompt = random_prompt(length, rng.choice((0, seed)))  # Seed 0 shares its prefix.
    body = {"prompt": prompt, "max_tokens": rng.randint(1, 12), "ignore_eos": True}
    if rng.random() < 0.85:
        usage = running.post("/v1/completions", body)["usage"]
        assert usage["completion_tokens"] == body["max_tokens"]
        return True
    connection = http.client.HTTPConnection(running.url.removeprefix("http://"))
    data = json.dumps(body | {"max_tokens": 300, "stream": True})
    connection.request("POST", "/v1/completions", data, {"Content-Type": "application/json"})
    time.sleep(rng.random() * 0.05)
    connection.close()
    return False


def counts_a_request_that_ends_on_a_stop_token(running):
    """Async scheduling has by then queued one more step, and no later traffic pushes the count."""

    def attended():
        return running.counters().by(metrics.KV_TOKENS, "kind")["attended"]

    before, deadline = attended(), time.monotonic() + 10
    body = {"prompt": [1, 2, 3], "logit_bias": {7: 100}, "stop_token_ids": [7]}
    assert running.post("/v1/completions", body)["choices"][0]["finish_reason"] == "stop"
    while attended() == before and time.monotonic() < deadline:
        time.sleep(0.1)
    return attended() > before


def soak(running):
    """Returns the memory before and after each round, and which requests were left to finish."""
    memory, finished = running.post("/collective_rpc", {"method": "memory"})["results"], []
    for first in range(0, ROUNDS * REQUESTS, REQUESTS):
        with ThreadPoolExecutor(32) as pool:
            finished += pool.map(lambda s: request(running, s), range(first, first + REQUESTS))
        memory += running.post("/collective_rpc", {"method": "memory"})["results"]
    return memory, finished


def test_many_requests_leave_no_error_and_no_more_growth_than_stock(tmp_path, beside_the_engines):
    models.save("qwen3", tmp_path)
    shared = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_CACHE_ROOT": str(tmp_path / "cache")}
    with (
        server.serve(str(tmp_path), ARGUMENTS, FAST | shared) as running,
        server.serve(str(tmp_path), ARGUMENTS, STOCK | shared) as stock,
    ):
        running.wait_until_ready(), stock.wait_until_ready()
        start_up = running.log_file.read_text()
        with ThreadPoolExecutor() as pool:
            (memory, finished), (stock_memory, _) = pool.map(soak, (running, stock))
        with urllib.request.urlopen(f"{running.url}/health") as response:
            assert response.status == 200
        tokens = running.counters().by(metrics.ATTENTION_TOKENS, "path")
        keys = running.counters().by(metrics.KV_TOKENS, "kind")
        is_counted = counts_a_request_that_ends_on_a_stop_token(running)
        text = running.log_file.read_text().removeprefix(start_up)
    print(memory, "stock", stock_memory, sum(finished), keys)
    assert 0 < sum(finished) < len(finished)
    assert tokens["decode"] and tokens["slice"] and tokens["stock"]
    assert 0 < keys["read"] < 0.95 * keys["attended"] and is_counted
    assert "the write is fused in 3 of 3 layers" in start_up
    assert "ERROR" not in text and "Traceback" not in text
    (allocated, _, host), last = memory[1], memory[-1]
    assert last[0] <= allocated + 2**20 and last[2] <= host + 2**25
    # PyTorch's allocator keeps a segment for each new largest buffer of FlashAttention 3's splits.
    # When that size comes up is a matter of timing, so the growth counts from before the traffic.
    assert last[1] - memory[0][1] <= stock_memory[-1][1] - stock_memory[0][1]
