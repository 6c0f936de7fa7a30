"""This module parses one line of a trace, which holds either block ids or a logged request."""

import json
import math
from array import array
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from itertools import accumulate
from typing import Any, Literal

from vllm_kvslice.traces import prompts
from vllm_kvslice.traces.fields import LineError, count, lookup, must_be, numeric, optional

ASSUMED_OUTPUT_TOKENS = 256
SECONDS = {"s": 1.0, "ms": 1e-3}

_MAX_SAMPLES = 1024
_MOONCAKE_BLOCK_TOKENS, _BAILIAN_BLOCK_TOKENS = 512, 16
# These are paths for `lookup`. "" is the line itself, and it comes last because a log's own
# `prompt` field may hold only the name of a template.
_BODIES = ("body", "request.body", "request", "request_body", "payload", "proxy_server_request", "")
_USAGES = ("usage.", "response.usage.", "response.body.usage.", "response_body.usage.", "")
_OUTPUT_COUNTS = ("completion_tokens", "output_tokens", "output_length")
_ANTHROPIC_INPUT = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_TIMES = ("timestamp", "created_at", "created", "startTime")
_EPOCH_SECONDS = 1e9, 1e11  # the years 2001 to 5138
_MAX_TIME = 1e20
# A chat template may add a system prompt that no log shows, and instructions for tools.
_TEMPLATE_TOKENS, _TOOL_TEMPLATE_TOKENS = 300, 1000


@dataclass(frozen=True)
class Request:
    """A request's prompt is given by `block_ids` alone, by `tokens`, or by `text`."""

    line: int
    time: float | None  # This is in seconds, from any origin.
    session: str | None = field(repr=False)
    prompt_tokens: int  # This is 0 until a text prompt has been tokenized.
    output_tokens: int  # Each sample generates this many tokens.
    output_source: Literal["recorded", "max_tokens", "assumed"] = "recorded"
    samples: int = 1
    block_ids: Sequence[int] = ()  # Equal ids mean an equal prefix. The last block may be partial.
    block_tokens: int = 16
    tokens: Sequence[int] = field(default=(), repr=False)
    text: Mapping[str, Any] | None = field(default=None, repr=False)  # a body for /tokenize
    salt: str = field(default="", repr=False)  # Requests with different salts share no prefix.
    logged_prompt_tokens: int = 0  # the prompt's length according to the log, or 0
    delay: float | None = None  # seconds from the end of the session's previous turn
    parent: str | None = field(default=None, repr=False)  # the session that this one continues

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.output_tokens

    def blocks(self) -> Iterator[tuple[int, int]]:
        """Yield each block's id and its number of tokens."""
        for index, block in enumerate(self.block_ids):
            yield block, min(self.block_tokens, self.prompt_tokens - index * self.block_tokens)

    def with_tokens(self, tokens: Sequence[int]) -> "Request":
        size = self.block_tokens
        blocks = (tuple(tokens[start : start + size]) for start in range(0, len(tokens), size))
        ids = chained(blocks, self.salt)
        return replace(self, prompt_tokens=len(tokens), block_ids=ids, tokens=tokens, text=None)


def chained(blocks: Iterable[Hashable], salt: Any = "") -> Sequence[int]:
    """Hash each block with all those before it, since a cache shares only whole prefixes."""
    ids = accumulate(blocks, lambda before, block: hash((before, block)), initial=hash(salt))
    return array("q", ids)[1:]  # A long trace has millions of ids, and an array is compact.


def parse(
    number: int, record: Mapping[str, Any], block_tokens: int | None, unit: str | None
) -> list[Request]:
    """Return the line's requests. A logged completion request may hold several prompts."""
    request = Request(number, None, _id(record, "session_id"), 0, 0)
    if record.get("delay") is not None and request.session is not None:
        if not 0 <= (delay := numeric(record["delay"])) < _MAX_TIME:
            raise LineError("'delay' must be a number of milliseconds, 0 or more")
        request = replace(request, delay=delay * SECONDS["ms"])
    if record.get("hash_ids") is None and (place := _body_place(record)) is not None:
        return _logged(replace(request, time=_time(record, unit, counts_ms=False)), record, place)
    if not record.keys() & {"hash_ids", "input_length", "output_length"}:
        raise LineError(
            "it has no 'hash_ids' (Mooncake's format), and no 'messages' or 'prompt' "
            "(a logged request, bare or under 'body' or 'request')"
        )
    # Alibaba's Bailian traces count seconds, and each turn names the previous one.
    if "parent_chat_id" in record:
        if request.session is None:
            session, parent = _id(record, "chat_id"), _id(record, "parent_chat_id")
            request = replace(request, session=session, parent=None if parent == "-1" else parent)
        block_tokens, unit = block_tokens or _BAILIAN_BLOCK_TOKENS, unit or "s"
    block_tokens = block_tokens or _MOONCAKE_BLOCK_TOKENS
    prompt = count(record.get("input_length"), "input_length", 1)
    output = count(record.get("output_length"), "output_length", 0)
    ids = record.get("hash_ids")
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int, str}:
        raise must_be(ids, "hash_ids", "a list of whole numbers or strings")
    if len(ids) != (blocks := math.ceil(prompt / block_tokens)):
        raise LineError(
            f"'hash_ids' has {len(ids):,} ids, but an 'input_length' of {prompt:,} takes "
            f"{blocks:,} blocks of {block_tokens:,} tokens. For other blocks, give --block-tokens"
        )
    request = replace(request, time=_time(record, unit, counts_ms=True), prompt_tokens=prompt)
    request = replace(request, block_ids=chained(map(str, ids)), block_tokens=block_tokens)
    return [replace(request, output_tokens=max(output, 1))]


def _id(record: Mapping[str, Any], name: str) -> str | None:
    value = record.get(name)
    if type(value) is float and value.is_integer():  # pandas writes 7.0 in a column with gaps.
        value = int(value)
    if value is not None and type(value) not in (int, str):
        raise LineError(f"'{name}' must be a string or a whole number")
    return None if value in (None, "") else str(value)


def _body_place(record: Mapping[str, Any]) -> str | None:
    """Return the path of the request's body. A chat's messages win over any `prompt` field."""
    bodies = {place: lookup(record, place) for place in _BODIES}
    for name in ("messages", "prompt"):
        for place, body in bodies.items():
            if isinstance(body, dict) and body.get(name) is not None:
                return place
            if name == "prompt" and isinstance(body, str) and body.lstrip().startswith("{"):
                raise LineError(f"'{place}' holds a string that is not valid JSON")
    return None


def _logged(request: Request, record: Mapping[str, Any], place: str) -> list[Request]:
    body, prefix = lookup(record, place), place and f"{place}."
    # LiteLLM logs the tools and the limits under this key.
    if isinstance(parameters := body.get("model_parameters"), dict):
        body = parameters | body
    found = prompts.of(body, prefix)
    samples = 1 if body.get("n") is None else count(body["n"], f"{prefix}n", 1, _MAX_SAMPLES)
    request = replace(
        _with_output(request, record, body, prefix, len(found) * samples),
        samples=samples,
        salt=optional(body, "cache_salt", str, prefix) or "",
    )
    logged = _logged_prompt_tokens(record)
    _check_text_is_whole(found, logged)
    # Prompts that were sent together do not wait for each other, so only the first is a turn.
    first = replace(request, logged_prompt_tokens=logged if len(found) == 1 else 0)
    requests = [first, *[replace(request, session=None, delay=None)] * (len(found) - 1)]
    return [
        replace(each, text=prompt) if isinstance(prompt, dict) else each.with_tokens(prompt)
        for each, prompt in zip(requests, found, strict=True)
    ]


def _with_output(
    request: Request, record: Any, body: Mapping[str, Any], prefix: str, completions: int
) -> Request:
    for name in (usage + name for usage in _USAGES for name in _OUTPUT_COUNTS):
        if (total := lookup(record, name)) is not None:
            output = math.ceil(count(total, name, 0) / completions)
            return replace(request, output_tokens=max(output, 1))
    for name in ("max_completion_tokens", "max_tokens"):  # vLLM prefers them in this order.
        if body.get(name) not in (None, 0, -1):  # Some servers take 0 or -1 to mean no limit.
            limit = count(body[name], prefix + name, 1)
            return replace(request, output_tokens=limit, output_source="max_tokens")
    return replace(request, output_tokens=ASSUMED_OUTPUT_TOKENS, output_source="assumed")


def _logged_prompt_tokens(record: Mapping[str, Any]) -> int:
    """Return the prompt's length as the log records it, or 0. Anthropic gives it in three parts."""
    for usage in _USAGES:
        for names in (("prompt_tokens",), _ANTHROPIC_INPUT):
            parts = (numeric(lookup(record, usage + name)) for name in names)
            if total := sum(n for n in parts if 0 < n < 2**32):
                return int(total)
    return 0


def _check_text_is_whole(found: Sequence[Any], logged: int) -> None:
    """Refuse a log that has redacted or cut its prompts. A token takes at least one byte."""
    text = json.dumps(found, ensure_ascii=False).encode(errors="surrogatepass")
    has_tools = "tools" in found[0]
    if logged > len(text) + (_TOOL_TEMPLATE_TOKENS if has_tools else _TEMPLATE_TOKENS):
        raise LineError(
            f"the log says that the prompt had {logged:,} tokens, but it holds under {len(text):,} "
            "bytes of text, so the prompt was redacted or cut. Log whole prompts, or 'hash_ids'"
        )
    if b'"content": "redacted-by-litellm"' in text:
        raise LineError("LiteLLM has redacted the prompt. Log whole prompts, or 'hash_ids'")


def _time(record: Mapping[str, Any], unit: str | None, *, counts_ms: bool) -> float | None:
    """Return the line's time in seconds, or None if it has none.

    Mooncake's traces count milliseconds from their start. Request logs count seconds since 1970.
    """
    name = next((name for name in _TIMES if record.get(name) is not None), None)
    if name is None:
        return None
    value = record[name]
    if isinstance(value, str) and "-" in value:
        with suppress(ValueError):
            moment = datetime.fromisoformat(value.replace("Z", "+00:00"))
            return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
    if not 0 <= (value := numeric(value)) < _MAX_TIME:
        raise LineError(f"'{name}' must be a number of 0 or more, or an ISO 8601 date and time")
    first, last = _EPOCH_SECONDS
    if value >= last:  # A value this large counts from 1970, in milliseconds or a finer unit.
        while value >= last:
            value /= 1000
        return value
    if unit is None and counts_ms == (value >= first):
        raise LineError(f"'{name}' could be in seconds or milliseconds: give --time-unit s or ms")
    return value * SECONDS[unit or ("ms" if counts_ms else "s")]
