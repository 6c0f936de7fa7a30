"""Keeps tokens and passwords out of reports, errors and progress lines."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise

HIDDEN = "(hidden)"

_SECRET_NAME = re.compile(
    r"TOKEN(?!S|IZ)|KEY(?![A-Z])|SECRET|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|AUTH(?!OR(?!IZ))"
    r"|(?<![A-Z])(?:PASS|PAT|PIN)(?![A-Z_])",
    re.IGNORECASE,
)
# Variables that tune a server. Any other might hold a secret under a name that does not say so.
_TUNING = re.compile(r"(?:VLLM|CUDA|CUBLAS|NCCL|OMP|MKL|TRITON|PT_HPU|HABANA)_|(?:PY)?TORCH")
_SWITCH = re.compile(r"\d{0,6}|true|false|yes|no|on|off", re.IGNORECASE)
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=\w\?)[\w.-]+=[^\s'\"]+")
_SHORTEST = 6  # to replace a shorter value wherever it occurs would garble the text


def public(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables as a report may show them."""

    def is_public(name: str, value: str) -> bool:
        is_plain = _TUNING.match(name) or _SWITCH.fullmatch(value)
        return bool(is_plain) and not _SECRET_NAME.search(name)

    return {n: scrub(value) if is_public(n, value) else HIDDEN for n, value in environment.items()}


def public_arguments(arguments: Sequence[str]) -> list[str]:
    """The flags as a report may show them. JSON that names a secret is hidden whole."""
    shown, flag = [], ""
    for word in arguments:
        start, value = "", word
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            start = flag + equals
        is_secret = _SECRET_NAME.search(flag) or ("{" in value and _SECRET_NAME.search(value))
        shown.append(start + (HIDDEN if value and is_secret else scrub(value)))
    return shown


def among(environment: Mapping[str, str], arguments: Sequence[str]) -> set[str]:
    """The values of the variables and flags whose names say that they are secret."""
    words = [part for word in arguments for part in word.split("=", 1)]
    flags = [pair for pair in pairwise(words) if pair[0][:2] == "--" != pair[1][:2]]
    named = (value for name, value in [*environment.items(), *flags] if _SECRET_NAME.search(name))
    return {value for value in named if len(value) >= _SHORTEST}


def scrub(text: str, values: Collection[str] = ()) -> str:
    """`text` without those values, and without the password or the query of any URL."""
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, HIDDEN)
    return _URL_SECRETS.sub(HIDDEN, text)
