"""Keeps tokens and passwords out of all that a command prints, and out of the logs it keeps."""

import json
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from itertools import pairwise
from typing import Any, TextIO

HIDDEN = "(hidden)"

_SECRET_NAME = re.compile(
    r"TOK(?!ENS|ENIZ)|KEY(?![A-Z])|SECRET|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|AUTH(?!OR(?!IZ))"
    r"|(?<![A-Z])(?:PASS|PAT|PIN)(?![A-Z_])",
    re.IGNORECASE,
)
# Variables that tune a server. Any other might hold a secret under a name that does not say so.
_TUNING = re.compile(r"(?:VLLM|CUDA|CUBLAS|NCCL|OMP|MKL|TRITON|PT_HPU|HABANA)_|(?:PY)?TORCH")
_SWITCH = re.compile(r"\d{0,6}|true|false|yes|no|on|off", re.IGNORECASE)
# What follows a URL's scheme, also after pathlib has joined its slashes, or a bare path's query.
_URL = re.compile(r"""(?:(?<=://)|(?<=\w:/)(?!/)|(?<=[\w/])(?=\?[\w.-]+=))[^\s'"\\]+""")
_QUERY = re.compile(r"[?#](?=.)")
# argparse quotes the words that it could not place, and a misspelt flag's name tells nothing.
_UNPLACED = re.compile(r"(?<=error: unrecognized arguments: ).*|(?<=error: ambiguous option: )\S+")
_NO_FLAG = re.compile(r"(?<!\S)(--?[A-Za-z][\w.-]*(?:=|(?!\S)))?(\S*)")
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
    """The values whose names say that they are secret, and the secret parts of URLs."""
    named = list(environment.items())
    for word, following in pairwise([*arguments, "--"]):
        name, equals, value = word.partition("=")
        if equals or (word.startswith("--") and not following.startswith("--")):
            named.append((name, value if equals else following))
    found = {value for name, value in named if _is_secret(name, value)}
    for word in arguments:
        _, is_url, address = word.partition("://")
        if is_url:
            user, _, place = address.rpartition("@")
            found |= {user, user.partition(":")[2], *_QUERY.split(place, maxsplit=1)[1:]}
    return {value for value in found if len(value) >= _SHORTEST}


def _is_secret(name: str, value: str) -> bool:
    # The number after --long-prefill-token-threshold is no token.
    return bool(_SECRET_NAME.search(re.split("[-_]", name)[-1] if value.isdigit() else name))


def scrub(text: str, values: Collection[str] = ()) -> str:
    """`text` without those values, and without the password or the query of any URL."""
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, HIDDEN).replace(json.dumps(value)[1:-1], HIDDEN)
    text = _URL.sub(lambda url: _public_address(url[0]), text)
    return _UNPLACED.sub(lambda words: _only_flags(words[0]), text)


def _public_address(address: str) -> str:
    """A password may hold any sign, so it reaches to the last `@`. So may a query."""
    user, at, place = address.rpartition("@")
    if _QUERY.search(user):
        return HIDDEN
    if query := _QUERY.search(place):
        place = place[: query.end()] + HIDDEN
    return f"{HIDDEN}@{place}" if at else place


def _only_flags(words: str) -> str:
    return _NO_FLAG.sub(lambda word: (word[1] or "") + (HIDDEN if word[2] else ""), words)


class _Scrubbed:
    def __init__(self, stream: TextIO, values: Collection[str]) -> None:
        self._stream, self._values = stream, values

    def write(self, text: str) -> int:
        self._stream.write(scrub(text, self._values))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def hidden_from_output(arguments: Sequence[str]) -> Iterator[None]:
    """Scrub all that Python prints in the block, whichever library prints it."""
    values = among({}, arguments)
    out, err = _Scrubbed(sys.stdout, values), _Scrubbed(sys.stderr, values)
    with redirect_stdout(out), redirect_stderr(err):
        yield
