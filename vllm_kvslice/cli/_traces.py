"""This module defines the options that name traces and say what to take from them."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from vllm_kvslice.bench.traffic import MAX_CONCURRENCY, MAX_REQUESTS
from vllm_kvslice.cli._options import number, whole_number
from vllm_kvslice.errors import UserError
from vllm_kvslice.traces import trace
from vllm_kvslice.traces.fields import MAX_TOKENS
from vllm_kvslice.traces.lines import ASSUMED_OUTPUT_TOKENS, SECONDS

MAX_ROUNDS = 1000
FORMATS_HELP = f"""\
the lines of a trace:
  A trace holds at most {trace.MAX_LINES:,} lines and {trace.MAX_BYTES >> 20} MiB. Each round starts
  with a cold cache. Lines with the same session_id are turns, and each waits
  for the one before it.

  A line of block ids has input_length, output_length and hash_ids. Two
  requests share a block only if its id and all the ids before it are equal.
  Its timestamp is in milliseconds. In AIPerf's traces, a turn with a delay
  holds only its new tokens. In Bailian's, times are in seconds, and
  parent_chat_id names the previous turn's chat_id.

  A logged request has messages or a prompt, either in the line itself or under
  body, request, request_body, payload or proxy_server_request. The system
  prompt, tools, n and cache_salt are kept, but not the sampling parameters.
  Its time is timestamp, created_at, created or startTime, in ISO 8601 or
  counted from 1970. Its output length is completion_tokens, output_tokens or
  output_length, in the line or its usage. Without those, it is
  max_completion_tokens or max_tokens, or else {ASSUMED_OUTPUT_TOKENS}."""


def _time_unit(text: str) -> str:
    if text not in SECONDS:
        raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(SECONDS)}")
    return text


_COUNT, _TOKENS = whole_number(1, MAX_REQUESTS), whole_number(1, MAX_TOKENS)
# Each option is both a flag that applies to all traces, and an `OPTION=VALUE` word for one trace.
_OPTIONS: dict[str, tuple[Callable[[str], Any], str, str]] = {
    "concurrency": (
        whole_number(1, MAX_CONCURRENCY),
        "N",
        "requests or sessions in flight (default: a trace follows its timestamps; 160 for custom)",
    ),
    "requests": (_COUNT, "N", "the first N (default: all; for custom, one batch or 10 s)"),
    "sessions": (_COUNT, "N", "the first N sessions"),
    "turns": (_COUNT, "N", "the first N turns of each session"),
    "max-output": (_TOKENS, "N", "cut each output at N tokens"),
    "max-length": (_TOKENS, "N", "leave out requests of more than N tokens, with their output"),
    "speed": (number(0.001, 10**6), "X", "follow the timestamps X times as fast"),
    "time-unit": (_time_unit, "s|ms", "the unit of timestamps that could be in either"),
    "block-tokens": (_TOKENS, "N", "tokens for each of hash_ids (default: 512; 16 for Bailian)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "recorded traffic",
        "These flags apply to every trace. After a file, words such as concurrency=16\n"
        "set them for that trace alone. name= and rounds= set its name and its rounds.",
    )
    group.add_argument(
        "--trace",
        action="append",
        nargs="+",
        default=[],
        metavar=("FILE", "OPTION=VALUE"),
        help="replay JSON Lines that hold block ids or logged requests; repeatable",
    )
    for name, (parse, metavar, meaning) in _OPTIONS.items():
        group.add_argument(f"--{name}", type=parse, metavar=metavar, help=meaning)


def add_arguments_for_one(parser: argparse.ArgumentParser) -> None:
    """Add the options for a single trace at a fixed concurrency."""
    group = parser.add_argument_group("an estimate of the gain on recorded traffic")
    group.add_argument(
        "--trace", type=Path, metavar="FILE", help="JSON Lines, as for kvslice bench serve"
    )
    meanings = {"concurrency": "requests or sessions in flight", "requests": "the first N"}
    for name, (parse, metavar, meaning) in _OPTIONS.items():
        if name not in ("speed", "time-unit"):
            meaning = meanings.get(name, meaning)
            group.add_argument(f"--{name}", type=parse, metavar=metavar, help=meaning)


def one(args: argparse.Namespace) -> trace.Trace | None:
    options = _given(args)
    if args.trace is None:
        if options:
            raise UserError(f"--{next(iter(options)).replace('_', '-')} needs --trace")
        return None
    if not args.concurrency:
        raise UserError("--trace needs --concurrency N: how many requests are in flight at once")
    return trace.load(args.trace, trace.Options(**options))


def _given(args: argparse.Namespace) -> dict[str, Any]:
    fields = (name.replace("-", "_") for name in _OPTIONS)
    return {name: value for name in fields if (value := getattr(args, name, None)) is not None}


def load_all(args: argparse.Namespace) -> Iterator[tuple[str, int | None, trace.Trace]]:
    """Yield each trace with its name, and its own number of rounds if it has one."""
    shared = _given(args)
    for name in shared:
        # The `custom` workload also takes these two options.
        if not args.trace and name not in ("concurrency", "requests"):
            raise UserError(f"--{name.replace('_', '-')} needs --trace")
    for file, *words in args.trace:
        path, options = Path(file), shared | dict(_own_options(file, words))
        name, rounds = options.pop("name", "") or path.stem, options.pop("rounds", None)
        yield name, rounds, trace.load(path, trace.Options(**options))


def _own_options(file: str, words: Sequence[str]) -> Iterator[tuple[str, Any]]:
    parsers = {name: parse for name, (parse, _, _) in _OPTIONS.items()}
    parsers |= {"name": str, "rounds": whole_number(1, MAX_ROUNDS)}
    for word in words:
        name, equals, value = word.partition("=")
        parse = parsers.get(name.replace("_", "-"))
        if not equals or parse is None:
            raise UserError(
                f"--trace {file}: {word!r} is not OPTION=VALUE with one of {', '.join(parsers)}. "
                "Each file needs a --trace of its own"
            )
        try:
            yield name.replace("-", "_"), parse(value)
        except argparse.ArgumentTypeError as error:
            raise UserError(f"--trace {file}: {name}: {error}") from None
