"""Starts the runs of `runs.py` in the background, side by side, on one GPU and one compile cache.

`KVSLICE_TEST_RUNS` is a regular expression that picks runs. A test that needs another is skipped.
"""

import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache

import pytest
import torch

from tests.gpu import models
from tests.gpu.generate import NEW_TOKENS
from tests.gpu.runs import ENGINE, EXPLAINED, RUNS, SECOND, WAVES
from tests.processes import ROOT
from vllm_kvslice import metrics
from vllm_kvslice.backends import recent

DISTURBED = "Error in memory profiling"  # Another process freed memory meanwhile.
TIMEOUT = 420


class Engines:
    def __init__(self, folder):
        self.folder, self.is_closing = folder, False
        self.names = [n for n in RUNS if re.search(os.environ.get("KVSLICE_TEST_RUNS", ""), n)]
        needed = dict.fromkeys(RUNS[name][0] for name in self.names)
        self.models = {name: models.save(name, folder / name) for name in needed}
        self.pool = ThreadPoolExecutor(1)
        self.waves = [self.pool.submit(self.run_all, wave) for wave in WAVES]

    def close(self):
        self.is_closing = True
        self.pool.shutdown()

    def run_all(self, wave):
        with ThreadPoolExecutor(len(os.sched_getaffinity(0)) + 8) as pool:
            jobs = [pool.submit(self.run, name) for name in wave if name in self.names]
            if wave is SECOND:
                jobs += [pool.submit(self.explain, n) for n in EXPLAINED if n in self.names]
            for job in jobs:
                job.result()

    def explain(self, name):
        model, variables, arguments = RUNS[name]
        command = ["-m", "vllm_kvslice", "explain", self.folder / model, "--json", "--vllm"]
        for key, value in (ENGINE | arguments).items():
            flag = f"--{key.replace('_', '-')}"
            if value is True:
                command.append(flag)
            elif value is not None:
                command += [flag, value if isinstance(value, str) else json.dumps(value)]
        self.execute(command, variables, self.folder / f"{name}.explained")

    def explained(self, name):
        self.log(name), self.waves[-1].result()
        text = (self.folder / f"{name}.explained").read_text()
        assert '"layers"' in text, text
        return json.JSONDecoder().raw_decode(text, text.index('{\n  "model"'))[0]["layers"]

    def run(self, name):
        model, variables, arguments = RUNS[name]
        spec = json.dumps(ENGINE | arguments | {"model": str(self.folder / model)})
        command = ["-m", "tests.gpu.generate", spec, self.folder / f"{name}.pt"]
        log = self.folder / f"{name}.log"
        self.execute(command, variables, log)
        if DISTURBED in log.read_text():
            self.execute(command, variables, log)

    def execute(self, arguments, variables, log):
        environment = os.environ | variables | {
            "VLLM_CACHE_ROOT": str(self.folder / "cache"),
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that every run forms the same batches
            "VLLM_HAS_FLASHINFER_CUBIN": "1",  # or vLLM would ask NVIDIA's server for them
            "OMP_NUM_THREADS": "1",
        }  # fmt: skip
        start = time.monotonic()
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=environment,
                stdout=output,
                stderr=subprocess.STDOUT,
            )
            while process.poll() is None:
                if self.is_closing or time.monotonic() > start + TIMEOUT:
                    process.kill()
                time.sleep(0.2)
            print(f"status {process.returncode} in {time.monotonic() - start:.0f} s", file=output)

    def log(self, name):
        if name not in self.names:
            pytest.skip(f"KVSLICE_TEST_RUNS leaves out {name}")
        self.waves[[name in wave for wave in WAVES].index(True)].result()
        return (self.folder / f"{name}.log").read_text()

    @cache  # noqa: B019  (one object lives as long as the tests)
    def result(self, name):
        log, path = self.log(name), self.folder / f"{name}.pt"
        assert path.exists(), log[-3000:]
        return torch.load(path)

    def ran(self, name, kernel):
        return any(kernel in each for each in self.result(name)["kernels"])

    def tokens(self, name, when="metrics", **labels):
        """The query tokens that the run counted under these labels."""
        return self._total(name, when, metrics.ATTENTION_TOKENS, labels)

    def keys(self, name, kind):
        """The keys that its decode attention `attended` to or `read`."""
        return self._total(name, "metrics", metrics.KV_TOKENS, {"kind": kind})

    def layers(self, name, path):
        """In how many layers start-up left that path on."""
        return self._total(name, "metrics at start", metrics.LAYERS, {"path": path, "reason": ""})

    def _total(self, name, when, metric, labels):
        samples = self.result(name)[when][metric]
        return sum(value for own, value in samples if labels.items() <= own.items())

    @cache  # noqa: B019
    def error(self, name):
        """Each request's RMS distance from Transformers' float32 logprobs for the same tokens."""
        return self._distance(self.result(name)["logprobs"], self._exact_logprobs(name))

    def error_of_the_format(self, name):
        """The same for that float32 model itself, once its cache is the run's compact one."""
        return self._distance(self._logprobs_in_the_format(name), self._exact_logprobs(name))

    def distance_from_the_format(self, name):
        return self._distance(self.result(name)["logprobs"], self._logprobs_in_the_format(name))

    @cache  # noqa: B019
    def _logprobs_in_the_format(self, name):
        cache_type, steps = RUNS[name][2]["kv_cache_dtype"], self.result(name)["steps"]
        if recent.keeps_recent_tokens(cache_type):
            return self._exact_logprobs(
                name, lambda model, tokens: models.reading_tiles(model, name, steps[tuple(tokens)])
            )
        return self._exact_logprobs(name, lambda *_: models.caching_in(cache_type))

    def _exact_logprobs(self, name, caching=lambda model, tokens: nullcontext()):
        result = self.result(name)
        self.waves[-1].result()  # This takes GPU memory, which would disturb a profiling run.
        model = self.models[RUNS[name][0]].to("cuda" if torch.cuda.is_available() else "cpu")
        by_lora = {False: model, True: models.with_lora(model)}
        requests = zip(result["prompts"], result["tokens"], result["has_lora"], strict=True)
        logits = []
        for prompt, tokens, lora in requests:
            inputs = torch.tensor([prompt + tokens[:-1]], device=model.device)
            with torch.no_grad(), caching(by_lora[lora], prompt + tokens):
                logits.append(by_lora[lora](inputs).logits[0, -NEW_TOKENS:].clone())
        return torch.stack(logits).log_softmax(-1).cpu()

    @staticmethod
    def _distance(logprobs, exact):
        return (logprobs.view_as(exact) - exact).square().mean((1, 2)).sqrt()

    def is_as_exact_as_stock(self, name):
        ours, stock = self.error(name), self.error(f"{name.split()[0]} stock")
        print(name, ours.mean(), ours.max(), "stock", stock.mean(), stock.max())
        return ours.mean() < 1.2 * stock.mean() and ours.max() < 1.5 * stock.max()

    def are_identical(self, first, second):
        a, b = self.result(first), self.result(second)
        return a["tokens"] == b["tokens"] and torch.equal(a["logprobs"], b["logprobs"])
