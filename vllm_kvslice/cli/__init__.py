"""This package runs the `kvslice` command.

A subcommand is a module with `add_arguments(parser)` and `run(args) -> int`. Only the one that is
asked for is imported, and it imports torch or vLLM inside `run`, so `--help` answers at once.
"""

import argparse
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module

from vllm_kvslice import __version__
from vllm_kvslice.errors import UserError
from vllm_kvslice.settings import SettingsError
from vllm_kvslice.tools import secrets

_COMMANDS = {
    "explain": "say what the plugin would do for a model, from its config alone",
    "plan": "show Gaudi's buckets and tiles for a request",
    "check": "report the set-up and prove the results on this device",
    "bench": "measure this hardware",
    "eval": "score stock vLLM and the plugin with lm-eval",
    "tasks": "print the folder of our lm-eval tasks, for lm_eval --include_path",
    "demo": "serve a small model and ask it about a long document",
}
_BENCHMARKS = {
    "write": "the KV-cache write beside vLLM's ops and a plain copy",
    "attention": "sliced attention beside the unsliced call",
    "layer": "prefill and decode from the paged cache beside vLLM's FlashAttention",
    "serve": "vllm serve with and without the plugin",
}
_INTERRUPTED = 130


def _add_commands(
    parser: argparse.ArgumentParser, commands: dict[str, str], words: Sequence[str], prefix: str
) -> None:
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in commands.items():
        child = subparsers.add_parser(name, help=summary, description=summary)
        if name not in words[:1]:
            continue
        if name == "bench":
            _add_commands(child, _BENCHMARKS, words[1:], "bench_")
            continue
        module = import_module(f"{__name__}.{prefix}{name}")
        child.add_argument("--json", action="store_true", help="print the result as JSON")
        module.add_arguments(child)
        child.set_defaults(run=module.run)


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(
        prog="kvslice", description="Inspect, prove and measure the vllm_kvslice plugin."
    )
    parser.add_argument("--version", action="version", version=f"kvslice {__version__}")
    _add_commands(parser, _COMMANDS, words, "")
    with secrets.hidden_from_output(words):
        try:
            args, unknown = parser.parse_known_args(words)
            if unknown:
                hint = "\nvLLM's own flags go after --vllm." if "vllm" in args else ""
                parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
            return args.run(args)
        except (UserError, SettingsError, OSError) as error:
            print(f"kvslice: {error}", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            return _INTERRUPTED
        except Exception:
            # Print the traceback inside this block, where the secrets are scrubbed from it.
            traceback.print_exc()
            return 1
