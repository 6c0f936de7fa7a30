"""`python -m scripts.int4_accuracy MODEL` compares kvslice_int4 with fp8, in the engine on the CPU.

The text is a list of names and six-digit codes, then Python source, then the names in another
order. The source's second half is the running text, and the repeated codes are the recall.

One engine reads it three times. In a single step attention sees only unrounded keys, which gives
the reference. The second pass also rounds the queries, keys and values as vLLM's fp8 cache does.
The third takes short steps, so it reads the codes as a decode would.
"""

import argparse
import difflib
import inspect
import os
import random
from collections import defaultdict
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from tests.backends.cpu.divergence import in_fp8
from tests.processes import CPU

_LONGEST_LIST = 1024
_UNEVEN_CHANNELS, _UNEVEN_FACTOR, _BIAS = [11, 26, 43, 58], 8, 40


def write_text(model: str, length: int, seed: int) -> tuple[list[int], range, list[range]]:
    """Return the tokens, and the positions of the running text and of each recalled code."""
    from transformers import AutoTokenizer

    tokenizer, generator = AutoTokenizer.from_pretrained(model), random.Random(seed)

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special_tokens=False)

    entries: list[tuple[list[int], list[int]]] = []
    tokens: list[int] = []
    while len(tokens) < min(length // 4, _LONGEST_LIST):
        name = "".join(generator.choice(x) for _ in range(3) for x in ("bdgklmnprst", "aeiou"))
        entries.append((encode(f"{name} ="), encode(f" {generator.randrange(10**5, 10**6)}")))
        tokens += [*entries[-1][0], *entries[-1][1], *encode("\n")]
    source = (inspect.getsource(argparse) + inspect.getsource(difflib))[4000 + 8000 * seed :]
    tokens += encode(source[: 8 * length])[: length - 2 * len(tokens)]
    running, codes = range(length // 2, len(tokens)), []
    for key, code in generator.sample(entries, len(entries)):
        codes.append(range(len(tokens) + len(key), len(tokens) + len(key) + len(code)))
        tokens += [*key, *code, *encode("\n")]
    return tokens, running, codes


class Engine:
    def __init__(self, model: str, dtype: str, keys: str, length: int) -> None:
        from vllm import LLM
        from vllm.model_executor.layers.attention import Attention

        self.keys, self.rounds_to_fp8, self.biases = keys, False, dict[str, Tensor]()
        attend = Attention.forward
        Attention.forward = lambda layer, *rows: attend(layer, *self._altered(layer, *rows))
        limits = {"max_model_len": length + 1, "max_num_batched_tokens": length, "max_num_seqs": 1}
        self.llm = LLM(
            model,
            dtype=dtype,
            kv_cache_dtype="kvslice_int4",
            enable_prefix_caching=False,
            skip_tokenizer_init=True,
            **limits,
        )

    def _altered(self, layer: Any, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """Make the keys uneven or biased. Neither changes the model's function."""
        size = layer.head_size
        query, key, value = (x.unflatten(-1, (-1, size)) for x in (query, key, value))
        if self.keys == "uneven":
            gain = key.new_ones(size).index_fill(0, torch.tensor(_UNEVEN_CHANNELS), _UNEVEN_FACTOR)
            query, key = query / gain, key * gain
        elif self.keys == "biased":  # RoPE turns these two channels the least.
            rms = self.biases.setdefault(layer.layer_name, key.square().mean().sqrt())
            channels = torch.tensor([size // 2 - 1, size - 1])
            key = key + key.new_zeros(size).index_fill(0, channels, _BIAS * rms)
        rows = (in_fp8(x).to(x.dtype) if self.rounds_to_fp8 else x for x in (query, key, value))
        return [x.flatten(1) for x in rows]

    def logprobs(self, tokens: list[int], positions: list[int], steps: list[int]) -> Tensor:
        """Read `tokens` in steps of these lengths, and predict those at `positions`."""
        from vllm import SamplingParams

        scheduler = self.llm.llm_engine.engine_core.engine_core.scheduler
        (model,), states = self.llm.apply_model(lambda model: model), []

        def end_step(module: Any, inputs: Any, output: Tensor) -> None:
            states.append(output)
            scheduler.max_num_scheduled_tokens = [*steps, 1][len(states)]

        scheduler.max_num_scheduled_tokens = steps[0]
        with model.register_forward_hook(end_step):
            prompt, one_token = {"prompt_token_ids": tokens}, SamplingParams(max_tokens=1)
            self.llm.generate(prompt, one_token, use_tqdm=False)
        assert [len(each) for each in states] == steps
        with torch.inference_mode():
            before = torch.cat(states)[torch.tensor(positions) - 1]
            return model.compute_logits(before).float().log_softmax(-1)


def _steps(tokens: int, size: int) -> list[int]:
    return [min(size, tokens - start) for start in range(0, tokens, size)]


def measure(engine: Engine, args: Any, seed: int) -> Iterator[tuple[str, dict[str, float]]]:
    """Yield the name and the figures of each pass over one text."""
    tokens, running, codes = write_text(args.model, args.tokens, seed)
    skipped = running.stop if args.recall_only else 0
    running = running[:0] if args.recall_only else running
    recall, exact = [position for code in codes for position in code], None
    short_steps = _steps(skipped, 2048) + _steps(len(tokens) - skipped, args.step)
    for name in ("reference", "fp8", "kvslice_int4")[args.recall_only :]:
        engine.rounds_to_fp8 = name == "fp8"
        steps = short_steps if name == "kvslice_int4" else [len(tokens)]
        found = engine.logprobs(tokens, [*running, *recall], steps)
        guesses = dict(zip(recall, found[len(running) :].argmax(-1).tolist(), strict=True))
        right = sum(all(guesses[at] == tokens[at] for at in code) for code in codes)
        figures: dict[str, float] = {"codes": len(codes), "right": right}
        if name == "reference":
            exact = found
        elif exact is not None:
            text, far = (exact.exp() * (exact - found)).sum(-1).tensor_split([len(running)])
            figures |= {"KL on running text": float(text.mean()), "KL on recall": float(far.mean())}
        yield name, figures


def _describe(figures: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.3g}" for name, value in figures.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--keys", choices=("uneven", "biased"))
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--texts", type=int, default=1, help="how many texts to average over")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--step", type=int, default=13, help="the tokens in a step")
    quick = "only count the recalled codes, and read the text before them in long steps"
    parser.add_argument("--recall-only", action="store_true", help=quick)
    args = parser.parse_args()
    os.environ.update(CPU)
    engine = Engine(args.model, args.dtype, args.keys, args.tokens)
    results = defaultdict(list)
    for seed in range(args.texts):
        for name, figures in measure(engine, args, seed):
            results[name].append(figures)
            print(f"text {seed}, {name}: {_describe(figures)}", flush=True)
    for name, rows in results.items():
        means = {key: fmean(row[key] for row in rows) for key in rows[0]}
        print(f"mean, {name}: {_describe(means)}")


if __name__ == "__main__":
    main()
