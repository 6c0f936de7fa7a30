"""This module checks the user's model and `vllm serve` arguments before a server starts."""

import os
import re
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from vllm_kvslice import log, settings
from vllm_kvslice.errors import UserError

HOST = "127.0.0.1"
VLLM_SERVE = sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"

_LOOPBACK = (HOST, "localhost")
_NOT_PLAIN_HTTP = ("--uds", "--api-key", "--ssl-keyfile", "--ssl-certfile", "--headless", "--grpc")
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?(:[\w.-]+)?")
_MAX_PORT = 65535


def check(model: str, arguments: Sequence[str]) -> int | None:
    """Refuse what could not work, and return the port that the user asks for, if any."""
    if find_spec("vllm") is None:
        raise UserError("vLLM is not installed in this environment")
    if not (_HUB_NAME.fullmatch(model) or "://" in model or os.path.exists(model)):
        raise UserError(f"there is no model folder '{model}', and it is not a name on the hub")
    return check_flags(arguments, "--vllm")


def check_flags(arguments: Sequence[str], source: str) -> int | None:
    """Check only the flags, and return the port. An error message starts with `source`."""
    for flag in _NOT_PLAIN_HTTP:
        if values(arguments, flag):
            raise UserError(
                f"{source} {flag} is refused: kvslice talks plain HTTP to its own server"
            )
    for host in values(arguments, "--host", in_config=False):
        if host not in _LOOPBACK:
            raise UserError(
                f"{source} --host {host} is refused: this server listens on {HOST} only"
            )
    ports = values(arguments, "--port", in_config=False)
    # A production server's file is fine to use here, but not with that server's address.
    if set(values(arguments, "--host")) - {*_LOOPBACK} or values(arguments, "--port") != ports:
        log.warning_once(
            f"the host and port in the --config file are not used. This server listens on {HOST}, "
            "on a free port unless you give --vllm --port"
        )
    port = None
    for text in ports:
        port = settings.parse_number(text)
        if port is None or not 0 <= port <= _MAX_PORT:
            raise UserError(f"{source} --port '{text}' is not a number from 0 to {_MAX_PORT}")
    return port or None


def values(arguments: Sequence[str], flag: str, *, in_config: bool = True) -> list[str]:
    """Return each value of `flag` as vLLM reads it. Those in a --config file come first."""
    if not arguments:
        return []
    from vllm.utils import argparse_utils

    class OneFlag(argparse_utils.FlexibleArgumentParser):
        """This parses one flag, since vLLM's full parser fails on a machine with no platform."""

        def parse_known_args(self, *given: Any) -> tuple[Any, list[str]]:
            return super().parse_known_args(*given)[0], []

        def load_config_file(self, file_path: str) -> list[str]:
            return super().load_config_file(file_path) if in_config else []

    argparse_utils.logger.disabled = True  # It would write to our standard output.
    parser = OneFlag(add_help=False)
    parser.add_argument(flag, dest="found", action="append", nargs="?", const="", default=[])
    try:
        return parser.parse_args(["serve", "MODEL", *arguments]).found
    except Exception as error:
        raise UserError(f"vLLM cannot read its flags: {error}") from None
