"""This module holds the --vllm option and the report lines of the commands that start a server."""

import argparse
import shlex
import subprocess
from collections.abc import Mapping
from typing import Any

from vllm_kvslice import settings
from vllm_kvslice.servers import variants
from vllm_kvslice.servers.paths import Paths
from vllm_kvslice.servers.server_arguments import VLLM_SERVE


class _VllmArguments(argparse.Action):
    """This stores the flags. If one asks for help, it prints vLLM's help and exits."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        setattr(namespace, self.dest, values)
        if asked := [word for word in values if word.partition("=")[0] in ("-h", "--help")]:
            variables = variants.plugin(variants.best_device()).environment
            command, environment = [*VLLM_SERVE, asked[0]], settings.child_environment(variables)
            done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
            print(done.stdout, end="")
            parser.exit(done.returncode)


def add_vllm_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--vllm",
        nargs=argparse.REMAINDER,
        action=_VllmArguments,
        default=[],
        help="pass everything after this to vllm serve",
    )


def describe(variant: Mapping[str, Any]) -> list[str]:
    """Return lines that say what ran in one of a report's variants."""
    paths = Paths(**variant["paths"])
    first, *others = paths.lines()
    others = others if paths.active else []
    if flags := variant["vllm_arguments"]:
        others.insert(0, f"flags: {shlex.join(flags)}")
    return [f"{variant['name']}: {first}", *(f"  {line}" for line in others)]
