"""Checks the model and the `vllm serve` arguments that a user gave, before a server starts."""

import os
import re
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from vllm_kvslice import log, settings
from vllm_kvslice.errors import UserError

HOST = "127.0.0.1"
VLLM_SERVE = sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"

_LOOPBACK = (HOST, "localhost")
_OUT_OF_REACH = ("--uds", "--api-key", "--ssl-keyfile", "--ssl-certfile", "--headless", "--grpc")
_SHORTEST_FLAG = 4  # vLLM takes any prefix that names one flag, such as --ho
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
    """As `check`, without the model. A message starts with `source`."""
    for flag in _OUT_OF_REACH:
        if values(arguments, flag):
            raise UserError(
                f"{source} {flag} is refused: kvslice talks plain HTTP to its own server"
            )
    for host in values(arguments, "--host"):
        if host not in _LOOPBACK:
            raise UserError(
                f"{source} --host {host} is refused: this server listens on {HOST} only"
            )
    for path in values(arguments, "--config", whole=True):
        _warn_of_an_address_in(Path(path))
    port = None
    for text in values(arguments, "--port"):
        port = settings.parse_number(text)
        if port is None or not 0 <= port <= _MAX_PORT:
            raise UserError(f"{source} --port '{text}' is not a number from 0 to {_MAX_PORT}")
    return port or None


def values(arguments: Sequence[str], flag: str, *, whole: bool = False) -> list[str]:
    """What follows each use of `flag`, however vLLM lets it be spelled."""
    found = []
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        name, equals, value = word.partition("=")
        shortest = len(flag) if whole else _SHORTEST_FLAG
        if len(name) >= shortest and flag.startswith(name.replace("_", "-")):
            found.append(value if equals else following)
    return found


def _warn_of_an_address_in(config: Path) -> None:
    """A production server's file is fine to use here, but not with that server's address."""
    import yaml

    try:
        values = yaml.safe_load(config.read_bytes())
    except yaml.YAMLError:
        return  # vLLM will name the line
    if isinstance(values, dict) and ("port" in values or values.get("host", HOST) not in _LOOPBACK):
        log.warning_once(
            f"the host and port in {config} are not used. This server listens on {HOST}, "
            "on a free port unless you give --vllm --port"
        )
