"""This module defines the variants to compare, each a server with its own variables and flags."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from typing import Any

from vllm_kvslice import settings
from vllm_kvslice.errors import UserError
from vllm_kvslice.servers.paths import Paths
from vllm_kvslice.tools import secrets

_FLAGS = "vllm"


@dataclass(frozen=True)
class Variant:
    name: str
    environment: Mapping[str, str]
    # `vllm serve` gets these after the arguments that all variants share.
    arguments: Sequence[str] = ()

    def check(self, paths: Paths) -> None:
        """Refuse to report on a server in which the plugin was meant to run and did not."""
        wanted = settings.read(settings.ENABLED, self.environment) is not False
        if wanted and not paths.active:
            reason = "; ".join(paths.notes) or "vLLM did not load it; is VLLM_PLUGINS set?"
            raise UserError(f"the plugin is not active in '{self.name}': {reason}")

    def describe(self, paths: Paths) -> dict[str, Any]:
        """Return the variant's entry in a report."""
        return {
            "name": self.name,
            "environment": secrets.public(self.environment),
            "vllm_arguments": secrets.public_arguments(self.arguments),
            "paths": asdict(paths),
        }


def best_device() -> str:
    """Return the device on which a server here would run: `hpu`, `cuda` or `cpu`."""
    if settings.read(settings.CPU):
        return "cpu"
    if find_spec("torch") is None:
        raise UserError("vLLM is not installed in this environment")
    from vllm_kvslice.tools.device import pick

    return pick(None, for_server=True)


def baseline(device: str) -> Variant:
    """Return the variant for stock vLLM.

    vLLM's wheel cannot serve on a CPU, so there the baseline is our platform without slicing.
    """
    if device == "cpu":
        return plugin(device, "unsliced", {settings.SLICE_ENABLED: "0"})
    return Variant("stock", {settings.ENABLED: "0"})


def plugin(
    device: str, name: str = "plugin", variables: Mapping[str, str] | None = None
) -> Variant:
    """Return the plugin with the user's settings and then `variables`. Bad values fail here."""
    environment = {settings.ENABLED: "1", **(variables or {})}
    current = settings.load(settings.child_environment(environment))
    if device == "cpu":
        environment[settings.CPU] = "1"
        # Slicing is all that there is to compare on a CPU.
        if current.strategy is None and current.slice_enabled is None:
            environment[settings.STRATEGY] = "pad"
    return Variant(name, environment)


def parse(device: str, words: Sequence[str]) -> Variant:
    """Read a variant from the words `NAME VARIABLE=VALUE ... vllm=FLAGS`."""
    name, *assignments = words
    if "=" in name or not name.strip():
        raise UserError("a variant starts with its name, and its variables follow")
    variables, arguments = {}, []
    for number, assignment in enumerate(assignments, 1):
        variable, equals, value = assignment.partition("=")
        if not equals or not variable.isidentifier():
            # The message does not quote the word, because it may be an access token.
            raise UserError(
                f"variant '{name}': word {number} after the name is not VARIABLE=VALUE "
                f"or {_FLAGS}='FLAGS'"
            )
        if variable == _FLAGS:
            arguments += _flags(name, value)
        else:
            variables[variable] = value
    return replace(plugin(device, name, variables), arguments=tuple(arguments))


def _flags(name: str, text: str) -> list[str]:
    """Split the flags as a shell would, without running one."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UserError(f"variant '{name}': cannot split {_FLAGS}=: {error}") from None
    if not words or not words[0].startswith("-"):
        raise UserError(f"variant '{name}': write its flags as {_FLAGS}='--kv-cache-dtype fp8'")
    return words
