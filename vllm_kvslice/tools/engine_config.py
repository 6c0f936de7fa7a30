"""This module builds vLLM's config for a model and flags, as `vllm serve` would make it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

from vllm_kvslice.errors import UserError


@cache
def _parser() -> Any:
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise UserError(f"vllm serve would refuse these flags with the error: {message}")

    parser = FlexibleArgumentParser(prog="vllm")
    serve = make_arg_parser(parser.add_subparsers().add_parser("serve"))
    parser.error = serve.error = refuse
    return parser


def configure(model: str, flags: Sequence[str]) -> Any:
    """Return the VllmConfig of `vllm serve MODEL FLAGS`."""
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.model_executor.models import registry
    from vllm.usage.usage_lib import UsageContext

    registry._run_in_subprocess = lambda work: work()  # A subprocess would lack our platform.
    _do_without_a_tokenizer()
    arguments = _parser().parse_args(["serve", model, *flags])
    arguments.model = model
    engine_arguments = AsyncEngineArgs.from_cli_args(arguments)
    return engine_arguments.create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER)


def _do_without_a_tokenizer() -> None:
    """Keep vLLM from treating a multimodal model as text-only because its tokenizer is missing.

    A real server has the tokenizer. The modalities depend only on the config and the flags, so vLLM
    can continue without one, as it does under `--skip-tokenizer-init`.
    """
    from vllm.multimodal import registry
    from vllm.tokenizers import cached_tokenizer_from_config

    def if_there_is_one(model_config: Any) -> Any:
        with suppress(Exception):  # Each tokenizer raises its own error for missing files.
            return cached_tokenizer_from_config(model_config)

    registry.cached_tokenizer_from_config = if_there_is_one
