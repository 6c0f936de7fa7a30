"""Options that several subcommands share."""

import argparse
from collections.abc import Callable

from vllm_kvslice import settings
from vllm_kvslice.errors import UserError

DEVICES = ("cpu", "cuda", "hpu")


def whole_number(low: int) -> Callable[[str], int]:
    """An argparse type that reads numbers as the environment variables are read."""

    def parse(text: str) -> int:
        value = settings.parse_number(text.strip())
        if value is None or value < low:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number of {low} or more, such as 4096 or 8K"
            )
        return value

    return parse


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=DEVICES, help="default: the accelerator, if any")


def check_request(query: int, context: int, tokens: int, length: int) -> None:
    """Refuse a prefill that an engine with these limits would never schedule."""
    if query > tokens:
        raise UserError(
            f"--query {query} exceeds --max-num-batched-tokens {tokens}: "
            "vLLM would split that prompt over several steps"
        )
    if query + context > length:
        raise UserError(
            f"--query {query} plus --context {context} exceeds --max-model-len {length}"
        )
