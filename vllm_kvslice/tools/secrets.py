"""This module keeps access tokens and passwords out of a command's output and its saved logs.

`among` finds them in the flags, in JSON within the flags and in a --config file. `scrub` then
removes them from any text, however vLLM or a library has quoted them.
"""

import json
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import cache
from pathlib import Path
from typing import Any, TextIO

HIDDEN = "(hidden)"

# A secret is a name, such as `a.b` for nested keys, and a value.
Secrets = frozenset[tuple[str, str]]

_SECRET_NAME = re.compile(
    r"TOK(?!ENS|ENIZ)|KEY(?![A-Z])|SECRET|PASSW|PASSPHRASE|CREDENTIAL|COOKIE|AUTH(?!OR(?!IZ))"
    r"|(?<![A-Z])(?:PASS|PAT|PIN|SAS|SIG|DSN|JWT|CREDS)(?![A-Z_])|[_.-]PWD|BEARER|SIGNATURE"
    r"|CONN(?:ECTION)?[_-]?STR|HEADERS\.|(?:API|ACCESS)[_-]?(?:KEY|TOKENS)",
    re.IGNORECASE,
)
# A name with one of these endings describes a secret, and does not hold one. Hiding its value, such
# as "default", everywhere would garble a report.
_ABOUT_A_SECRET = re.compile(r"[_-](?:prefix|type|mode|method|file|path|dir)$", re.IGNORECASE)
_NUMBER = re.compile(r"-?[\d.]+[kKmMgG]?")
_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*")
# This finds `name: value` and `name=value` also in JSON or YAML that does not parse.
_PAIR = re.compile(
    r"""(?<![\w.-])((?:[\w.-]|\\u[0-9a-fA-F]{4})+)\\*["']?\s*[:=][\s\[]*"""
    r"""(?=(?:"((?:\\.|[^"\\\n])+)|'([^'\n]+)|\\*"?[*!&]?([^\s"'\\,;&{}\]]+)))"""
)
# These variables tune a server. Any other might hold a secret under a name that does not say so.
_TUNING = re.compile(r"(?:VLLM|CUDA|CUBLAS|NCCL|OMP|MKL|TRITON|PT_HPU|HABANA)_|(?:PY)?TORCH")
_SWITCH = re.compile(r"\d{0,6}|true|false|yes|no|on|off", re.IGNORECASE)
# This matches a query string, or what follows a URL's scheme, even after pathlib has collapsed `//`
# to `/`.
_URL = re.compile(r"""(?:(?<=://)|(?<=\w:/)(?!/)|(?<=[\w/])(?=\?[\w.-]+=))[^\s'"\\]+""")
_QUERY = re.compile(r"[?#](?=.)")
# argparse quotes the words that it does not know, and a misspelt flag may have a secret value.
_UNKNOWN = re.compile(r"(?<=error: unrecognized arguments: ).*|(?<=error: ambiguous option: )\S+")
_WORD = re.compile(r"(?<!\S)(--?[A-Za-z][\w.-]*(?:=|(?!\S)))?(\S*)")
# pydantic quotes only the two ends of a long input, so a secret may appear in part.
_SHORTENED_INPUT = re.compile(r"(?<=input_value=).{0,60}\.\.\..{0,60}?(?=, input_type=)")
_SHORTEST = 6  # A shorter value is hidden only after its name, since it may be part of any word.


def public(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables as a report may show them."""

    def is_public(name: str, value: str) -> bool:
        is_plain = _TUNING.match(name) or _SWITCH.fullmatch(value)
        return bool(is_plain) and not _SECRET_NAME.search(name) and not _holds_secret(name, value)

    return {n: scrub(value) if is_public(n, value) else HIDDEN for n, value in environment.items()}


def public_arguments(arguments: Sequence[str]) -> list[str]:
    """Return the flags as a report may show them. JSON that holds a secret is hidden whole."""
    return [
        word.removesuffix(value) + (HIDDEN if _holds_secret(flag, value) else scrub(value))
        for word, flag, value in _flag_values(arguments)
    ]


def among(environment: Mapping[str, str], arguments: Sequence[str]) -> Secrets:
    """Find the values whose names say that they are secret, and the secret parts of URLs."""
    named = [pair for name, value in environment.items() for pair in _leaves(name, value)]
    found: set[tuple[str, str]] = set()
    for _, flag, value in _flag_values(arguments):
        named += _leaves(flag, value)
        variable, _, assigned = value.partition("=")
        if flag == "--config":
            named += _config_leaves(Path(value))
        elif variable == "vllm":  # A variant gives all its flags in one word.
            with suppress(ValueError):
                found |= among({}, shlex.split(assigned))
        elif variable.isidentifier():
            named += _leaves(variable, assigned)
    found |= {(name, value) for name, value in named if _is_secret(name, value)}
    for _, value in named:
        if "://" in value and not value.lstrip().startswith("{"):
            user, _, place = value.partition("://")[2].rpartition("@")
            parts = user, user.partition(":")[2], *_QUERY.split(place, maxsplit=1)[1:]
            found |= {("password", part) for part in parts if len(part) >= _SHORTEST}
    return frozenset(found)


def _flag_values(arguments: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    """Yield each word, the flag that it belongs to, and the part of the word that is a value."""
    flag = ""
    for word in arguments:
        name, _, value = word.partition("=")
        if _FLAG.fullmatch(name):
            flag = name
            yield word, flag, value
        else:
            yield word, flag, word


def _leaves(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yield every named value within `value`, which may be JSON that holds more JSON."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(f"{name}.{key}", inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves(name, inner)
    elif value is not None:
        yield name, (text := str(value))
        for match in _PAIR.finditer(text):
            yield json.loads(f'"{match[1]}"'), match[match.lastindex or 1]
        if name.endswith("+"):  # vLLM splits such a flag's value into a list.
            yield from _leaves(name[:-1], text.split(","))
        if text.lstrip().startswith(("{", "[", '"')):
            with suppress(ValueError, RecursionError):
                yield from _leaves(name, json.loads(text))


def _config_leaves(path: Path) -> Iterator[tuple[str, str]]:
    with suppress(Exception):  # vLLM reports a file that cannot be read.
        import yaml

        text = path.read_text(errors="replace") if path.is_file() else ""
        yield from list(_leaves("", text))[1:]  # This also works for broken YAML.
        yield from _leaves("", yaml.safe_load(text))


def _is_secret(name: str, value: str) -> bool:
    if value.lower() in ("", "true", "false", "null", "none") or _ABOUT_A_SECRET.search(name):
        return False
    if _NUMBER.fullmatch(value):  # The number after --long-prefill-token-threshold is not secret.
        name = "_" + re.split("[-_.]", name)[-1]
    return bool(_SECRET_NAME.search(name))


def _holds_secret(name: str, value: str) -> bool:
    return any(_is_secret(*leaf) for leaf in _leaves(name, scrub(value)))


@cache
def _patterns(secrets: Secrets) -> list[re.Pattern[str]]:
    """Return patterns whose first group is kept. A long value comes before any part of it."""
    long, short = set(), set()
    for name, value in secrets:
        # A logger puts its prefix before each line, and our errors join a text's lines.
        spellings = {value, " ".join(value.split()), *value.splitlines()} - {""}
        for _ in range(3):  # Each level of JSON, of repr or of a shell's quoting escapes it again.
            for text in list(spellings):
                spellings |= {json.dumps(text, ensure_ascii=each)[1:-1] for each in (True, False)}
                spellings |= {
                    repr(text)[1:-1],
                    repr(f'"{text}')[2:-1],
                    shlex.quote(f" {text}")[2:-1],
                }
        long |= {text for text in spellings if len(text) >= _SHORTEST}
        if len(value) < _SHORTEST:
            key = "[-_]".join(map(re.escape, re.split("[-_]", name.split(".")[-1].strip("-+"))))
            forms = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
            short.add(rf"""(\b{key}[\\"']*[:=, ]\s*(?:\[[^\]\n]*?)?[\\"']*)(?:{forms})(?!\w)""")
    ordered = sorted(long, key=len, reverse=True)
    return [re.compile(each) for each in (*(f"(){re.escape(text)}" for text in ordered), *short)]


def scrub(text: str, secrets: Secrets = frozenset()) -> str:
    """Return `text` without those secrets, and without the password or the query of any URL."""
    for pattern in _patterns(secrets):
        text = pattern.sub(rf"\1{HIDDEN}", text)
    text = _SHORTENED_INPUT.sub(HIDDEN, text) if secrets else text
    text = _URL.sub(lambda url: _public_address(url[0]), text)
    return _UNKNOWN.sub(lambda words: _only_flags(words[0]), text)


def _public_address(address: str) -> str:
    """Hide all up to the last `@`, because a password or a query may hold any character."""
    user, at, place = address.rpartition("@")
    if _QUERY.search(user):
        return HIDDEN
    if query := _QUERY.search(place):
        place = place[: query.end()] + HIDDEN
    return f"{HIDDEN}@{place}" if at else place


def _only_flags(words: str) -> str:
    return _WORD.sub(lambda word: (word[1] or "") + (HIDDEN if word[2] else ""), words)


class _Scrubbed:
    def __init__(self, stream: TextIO, secrets: Secrets) -> None:
        self._stream, self._secrets = stream, secrets

    def write(self, text: str) -> int:
        self._stream.write(scrub(text, self._secrets))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def hidden_from_output(arguments: Sequence[str]) -> Iterator[None]:
    """Scrub all that Python prints in the block, whichever library prints it."""
    secrets = among({}, arguments)
    out, err = _Scrubbed(sys.stdout, secrets), _Scrubbed(sys.stderr, secrets)
    with redirect_stdout(out), redirect_stderr(err):
        yield
