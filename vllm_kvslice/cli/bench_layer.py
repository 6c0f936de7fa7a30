"""`kvslice bench layer` times the attention that a server picks, beside FlashAttention."""

import argparse
import re
import sys
from collections.abc import Collection
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

from vllm_kvslice import formats, limits
from vllm_kvslice.bench import layer_models
from vllm_kvslice.bench.layer_steps import PEER, SURVEY, Batch, Case, Figure, Options, Shape
from vllm_kvslice.cli._layer_report import Report
from vllm_kvslice.cli._options import add_count, check_heads, require_kernels, whole_number
from vllm_kvslice.errors import UserError

_VLLM_CACHES = {"bfloat16": formats.BFLOAT16, "fp8": formats.FP8_E4M3}
_CACHES = _VLLM_CACHES | formats.COMPACT
_SHAPE = {"--heads": 32, "--kv-heads": 8, "--head-size": 128, "--block-size": 64}
_STEPS = (
    "8K+0 8K+24K 2K+24K 8K+120K 1x320 1x4K 1x32K 8x1-8K 32x320 32x4K 32x1-8K 64x1-2K 32x1-8K:4 "
    "128x1-512@8K"
)
_MAX_SIZE, _MAX_HEADS, _MAX_HEAD_SIZE, _MAX_KEYS = 2**16, 1024, 256, 2**24
_NUMBER = r"([^-+x@:]+)"
_DECODES = re.compile(
    rf"{_NUMBER}x{_NUMBER}(?:-{_NUMBER})?(?:@(?:{_NUMBER}x)?{_NUMBER})?(?::{_NUMBER})?"
)


def _step(text: str) -> tuple[str, Batch]:
    positive = whole_number(1, _MAX_KEYS)
    if match := re.fullmatch(rf"{_NUMBER}\+{_NUMBER}", text):
        query = whole_number(2, _MAX_KEYS)(match[1])
        length = query + whole_number(0, _MAX_KEYS)(match[2])
        return text, Batch(1, query, length, length, is_decode=False)
    if match := _DECODES.fullmatch(text):
        requests, low, high, prefixes, prefix_len, tokens = match.groups()
        lengths = sorted(map(positive, (low, high or low)))
        shared = positive(prefixes or "1"), positive(prefix_len) if prefix_len else 0
        return text, Batch(
            positive(requests), positive(tokens or "1"), lengths[0], lengths[1], *shared
        )
    examples = "8K+24K, 32x320, 32x1-8K:4 or 128x1-512@8K"
    raise argparse.ArgumentTypeError(f"{text!r} is not a step such as {examples}")


def _add_names(parser: Any, flag: str, known: Collection[str], meaning: str) -> None:
    def parse(text: str) -> list[str]:
        names = list(dict.fromkeys(text.split(",")))
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
        return names

    help_text = f"{meaning}: any of {', '.join(known)}, with commas between them"
    parser.add_argument(flag, type=parse, metavar="NAMES", help=help_text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "given_steps",
        type=_step,
        nargs="*",
        metavar="STEP",
        help="a prefill QUERY+CONTEXT, or decodes REQUESTSxKEYS or REQUESTSxFEWEST-MOST; decodes "
        "may add a shared prefix, @KEYS or @PREFIXESxKEYS, and then :TOKENS for each request "
        f"(default: {_STEPS})",
    )
    for option, default in _SHAPE.items():
        add_count(parser, option, 1, _MAX_SIZE, default=default)
    add_count(parser, "--window", 1, _MAX_KEYS, "a sliding window")
    cache = parser.add_mutually_exclusive_group()
    cache.add_argument("--fp8", action="store_true", help="an fp8 cache, not bfloat16")
    _add_names(cache, "--kv-cache-dtype", _CACHES, "the caches for our kernels")
    parser.add_argument(
        "--peer",
        choices=_VLLM_CACHES,
        help="what FlashAttention reads beside a compact cache (default: bfloat16, or fp8 with "
        "--models)",
    )
    parser.add_argument(
        "--chunk-size",
        type=whole_number(1),
        nargs="+",
        default=[],
        metavar="N",
        help="chunk sizes to time beside the default",
    )
    for flag, meaning in {
        "--all-paths": "also time our paths that a server does not pick for a step",
        "--check-only": "check the results, and time nothing",
        "--survey": "time decodes in the head shapes of many models",
        "--models": "time typical steps on the layers of published models, and sum them up",
    }.items():
        parser.add_argument(flag, action="store_true", help=meaning)
    _add_names(parser, "--layers", layer_models.LAYERS, "with --models, only these layers")
    _add_names(parser, "--steps", layer_models.STEPS, "with --models, only these steps")


def run(args: argparse.Namespace) -> int:
    cases, options, report = _cases(args), _options(args), Report(args.json)
    for case in cases:
        _check(case.step, case.shape, case.batch)
        for cache in options.caches_for(case.shape):
            _check_format(cache, case.shape)
    with redirect_stdout(sys.stderr):  # vLLM logs to stdout.
        results = _measure(cases, options, report)
    report.end(layer_models.summary(results) if args.models else None)
    ours = (figure for _, figures in results for figure in figures if figure.role != PEER)
    return 1 if any(figure.failure for figure in ours) else 0


def _options(args: argparse.Namespace) -> Options:
    names = args.kv_cache_dtype or ["fp8" if args.fp8 else "bfloat16"]
    return Options(
        caches=tuple(_CACHES[name] for name in names),
        compact_peer=_CACHES[args.peer or ("fp8" if args.models else "bfloat16")],
        chunk_sizes=tuple(args.chunk_size),
        all_paths=args.all_paths,
        is_timed=not args.check_only,
    )


def _cases(args: argparse.Namespace) -> list[Case]:
    if args.models:
        if args.given_steps or args.survey:
            raise UserError("--models has steps of its own; pick among them with --steps")
        layers, names = args.layers or layer_models.LAYERS, args.steps or layer_models.STEPS
        return layer_models.cases(layers, list(names), args.block_size)
    if args.layers or args.steps:
        raise UserError("--layers and --steps need --models")
    given = Shape(args.heads, args.kv_heads, args.head_size, args.block_size, args.window)
    steps = dict(args.given_steps or map(_step, () if args.survey else _STEPS.split()))
    cases = [Case("", name, given, step) for name, step in steps.items()]
    for heads, kv_heads, size, window, listed in SURVEY if args.survey else ():
        shape = replace(given, heads=heads, kv_heads=kv_heads, head_size=size, window=window)
        cases += [Case("", name, shape, step) for name, step in map(_step, listed.split())]
    return cases


def _check_format(cache: formats.CacheFormat, shape: Shape) -> None:
    if not cache.vllm_can_read and shape.head_size not in cache.head_sizes:
        raise UserError(f"{cache.name} takes a --head-size in {cache.head_sizes}")
    if shape.block_size % cache.tile_tokens:
        raise UserError(f"{cache.name} takes a --block-size that {cache.tile_tokens} divides")


def _check(name: str, shape: Shape, step: Batch) -> None:
    check_heads(shape.heads, shape.kv_heads)
    for option, value in (("--block-size", shape.block_size), ("--head-size", shape.head_size)):
        if value % limits.BLOCK_MULTIPLE:
            raise UserError(f"{option} {value} is not a multiple of {limits.BLOCK_MULTIPLE}")
    if shape.head_size > _MAX_HEAD_SIZE and not step.is_decode:
        raise UserError(f"a prefill takes a --head-size of at most {_MAX_HEAD_SIZE}")
    if shape.heads > _MAX_HEADS:
        raise UserError(f"--heads {shape.heads} is above the limit of {_MAX_HEADS}")
    if step.is_decode and not limits.decode_fits(shape.head_size, shape.heads // shape.kv_heads):
        raise UserError(
            f"decode attention takes a --head-size in {tuple(limits.MAX_GROUPS)}, and at most "
            f"{limits.MAX_GROUPS.get(shape.head_size, 32)} heads for each KV head; "
            "name prefill steps only"
        )
    tokens = step.requests * step.query_len
    if step.is_decode and (step.requests > limits.MAX_REQUESTS or tokens > limits.MAX_TOKENS):
        raise UserError(
            f"the step {name} is past the limit of {limits.MAX_REQUESTS} requests and "
            f"{limits.MAX_TOKENS} new tokens"
        )


def _measure(
    cases: list[Case], options: Options, report: Report
) -> list[tuple[Case, list[Figure]]]:
    gpu = require_kernels()
    import torch

    from vllm_kvslice.tools.device import has_flash_attention_3

    if not has_flash_attention_3():
        raise UserError("FlashAttention 3 needs vLLM and a Hopper GPU")
    from vllm_kvslice.bench import layer  # This imports vLLM.

    report.begin(
        {
            "device": gpu,
            "torch": torch.__version__,
            "block_size": cases[0].shape.block_size,
            "copy_bytes_per_second": layer.copy_rate() if options.is_timed else None,
        }
    )
    results = []
    for case in cases:
        figures = layer.measure(case, options)
        report.add(case, figures)
        results.append((case, figures))
    return results
