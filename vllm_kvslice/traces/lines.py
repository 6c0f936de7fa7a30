"""One line of a trace: in Mooncake's format, or a logged OpenAI-style request.

Prompts are private, so an error names a field and never quotes what it holds.
"""

import json
import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from typing import Any, Literal

MAX_TOKENS = 2**24
ASSUMED_OUTPUT_TOKENS = 256
SECONDS = {"s": 1.0, "ms": 1e-3}

_MAX_SAMPLES = 1024
_MOONCAKE = ("hash_ids", "input_length", "output_length")
# Where logs keep each part. A dot leads into an object, and "" is the line itself.
_BODIES = ("", "body", "request", "request.body", "request_body")
_USAGES = ("usage", "response.usage", "response.body.usage", "response_body.usage")
_TIMES = ("timestamp", "created_at", "created")
# Only these reach the server. Others could make it fetch a URL or run a template from the log.
_MESSAGE_FIELDS = ("role", "name", "tool_calls", "tool_call_id", "reasoning", "reasoning_content")
_CHAT_FIELDS = {
    "tools": list,
    "documents": list,
    "chat_template_kwargs": dict,
    "reasoning_effort": str,
    "add_generation_prompt": bool,
    "continue_final_message": bool,
    "add_special_tokens": bool,
}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_KINDS = {list: "a list", dict: "an object", str: "a string", bool: "true or false"}
_EPOCH_SECONDS = 1e9, 1e11  # the years 2001 to 5138
_MAX_TIME = 1e20


class LineError(Exception):
    """What is wrong with a line. The reader adds the file and the line's number."""


@dataclass(frozen=True)
class Request:
    """Its prompt is given by `block_ids` alone, by `tokens`, or by `text`."""

    line: int
    time: float | None  # in seconds, from any origin
    session: str | None = field(repr=False)
    prompt_tokens: int  # 0 while the prompt is text
    output_tokens: int  # of each sample
    output_source: Literal["recorded", "max_tokens", "assumed"] = "recorded"
    samples: int = 1
    block_ids: Sequence[int] = ()  # equal ids mean an equal prefix; the last may be partial
    block_tokens: int = 16
    tokens: Sequence[int] = field(default=(), repr=False)
    text: Mapping[str, Any] | None = field(default=None, repr=False)  # a body for /tokenize
    salt: str = field(default="", repr=False)  # requests share a prefix only under an equal one

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.output_tokens

    def blocks(self) -> Iterator[tuple[int, int]]:
        """Each block's id and its number of tokens."""
        for index, block in enumerate(self.block_ids):
            yield block, min(self.block_tokens, self.prompt_tokens - index * self.block_tokens)

    def with_tokens(self, tokens: Sequence[int]) -> "Request":
        ids = [hash(self.salt)]
        for start in range(0, len(tokens), self.block_tokens):
            ids.append(hash((ids[-1], *tokens[start : start + self.block_tokens])))
        return replace(self, prompt_tokens=len(tokens), block_ids=ids[1:], tokens=tokens, text=None)


def parse(number: int, record: Any, block_tokens: int, time_unit: str | None) -> list[Request]:
    """The line's requests. A completion request may hold several prompts."""
    if not isinstance(record, dict):
        raise LineError("it is not a JSON object. A trace has one object on each line")
    session = record.get("session_id")
    if session is not None and type(session) not in (int, str):
        raise LineError("'session_id' must be a string or a whole number")
    session = None if session in (None, "") else str(session)
    if "hash_ids" not in record:
        for place in _BODIES:
            body = _at(record, place)
            if isinstance(body, dict) and ("messages" in body or "prompt" in body):
                time = _time(record, time_unit, is_mooncake=False)
                return _logged(Request(number, time, session, 0, 0), record, body, place)
    if not any(name in record for name in _MOONCAKE):
        raise LineError(
            "it has no 'hash_ids' (Mooncake's format), and no 'messages' or 'prompt' "
            "(a logged request, bare or under 'body' or 'request')"
        )
    prompt = _count(record.get("input_length"), "input_length", 1)
    output = _count(record.get("output_length"), "output_length", 0)
    ids = record.get("hash_ids")
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int, str}:
        raise LineError(_must_be(ids, "hash_ids", "a list of whole numbers or strings"))
    if len(ids) != (blocks := math.ceil(prompt / block_tokens)):
        raise LineError(
            f"'hash_ids' has {len(ids):,} ids, but an 'input_length' of {prompt:,} takes "
            f"{blocks:,} blocks of {block_tokens:,} tokens. For other blocks, give --block-tokens"
        )
    request = Request(number, _time(record, time_unit, is_mooncake=True), session, prompt, 0)
    ids = array("q", map(hash, map(str, ids)))  # A long trace has millions of them.
    return [
        replace(request, output_tokens=max(output, 1), block_ids=ids, block_tokens=block_tokens)
    ]


def _logged(request: Request, record: Any, body: Mapping[str, Any], place: str) -> list[Request]:
    at = place and f"{place}."
    prompts = [_chat(body, at)] if body.get("messages") is not None else _prompts(body, at)
    samples = 1 if body.get("n") is None else _count(body["n"], f"{at}n", 1, _MAX_SAMPLES)
    salt = _optional(body, "cache_salt", str, at) or ""
    request = replace(request, samples=samples, salt=salt)
    request = _with_output(request, record, body, at, len(prompts) * samples)
    # Prompts that were sent together do not wait for each other, so only the first is a turn.
    each = [request, *[replace(request, session=None)] * (len(prompts) - 1)]
    return [
        replace(one, text=prompt) if isinstance(prompt, dict) else one.with_tokens(prompt)
        for one, prompt in zip(each, prompts, strict=True)
    ]


def _with_output(
    request: Request, record: Any, body: Mapping[str, Any], at: str, completions: int
) -> Request:
    request = replace(request, output_tokens=ASSUMED_OUTPUT_TOKENS, output_source="assumed")
    for name in ("max_tokens", "max_completion_tokens"):  # the later one wins, as in vLLM
        if body.get(name) is not None:
            limit = _count(body[name], at + name, 1)
            request = replace(request, output_tokens=limit, output_source="max_tokens")
    for place in _USAGES:
        name = f"{place}.completion_tokens"
        if (total := _at(record, name)) is not None:
            output = max(math.ceil(_count(total, name, 0) / completions), 1)
            return replace(request, output_tokens=output, output_source="recorded")
    return request


def _prompts(body: Mapping[str, Any], at: str) -> list[Any]:
    """For each prompt, its tokens or a body for /tokenize."""

    def is_prompt(value: Any) -> bool:
        if isinstance(value, list):
            return set(map(type, value)) == {int} and min(value) >= 0
        return isinstance(value, str) and value != ""

    given = body.get("prompt")
    prompts = [given] if is_prompt(given) else given
    if not (isinstance(prompts, list) and prompts and all(map(is_prompt, prompts))):
        kinds = "text, token ids or a list of either, and not empty"
        raise LineError(_must_be(given, at + ("prompt" if "prompt" in body else "messages"), kinds))
    special = _optional(body, "add_special_tokens", bool, at) is not False
    return [
        {"prompt": each, "add_special_tokens": special} if isinstance(each, str) else each
        for each in prompts
    ]


def _chat(body: Mapping[str, Any], at: str) -> dict[str, Any]:
    messages = body["messages"]
    if not isinstance(messages, list) or not messages:
        raise LineError(f"'{at}messages' must be a list, and not empty")
    chat = {name: _optional(body, name, kind, at) for name, kind in _CHAT_FIELDS.items()}
    functions = _optional(body, "functions", list, at) or []  # the older name of tools
    chat["tools"] = (
        chat["tools"] or [{"type": "function", "function": f} for f in functions] or None
    )
    chat["messages"] = [_message(each, f"{at}messages[{i}]") for i, each in enumerate(messages)]
    return {name: value for name, value in chat.items() if value is not None}


def _message(message: Any, name: str) -> dict[str, Any]:
    if not isinstance(message, dict):
        raise LineError(f"'{name}' must be an object")
    if not isinstance(role := message.get("role"), str):
        raise LineError(_must_be(role, f"{name}.role", "a string"))
    content = message.get("content")
    if isinstance(content, list):
        content = [_text_part(part, f"{name}.content[{i}]") for i, part in enumerate(content)]
    elif not isinstance(content, str) and (content is not None or role != "assistant"):
        raise LineError(_must_be(content, f"{name}.content", "a string or a list of parts"))
    kept = {key: message[key] for key in _MESSAGE_FIELDS if message.get(key) is not None}
    return {**kept, "content": content}


def _text_part(part: Any, name: str) -> dict[str, str]:
    """A new part, since vLLM may take one for media by any of its keys."""
    if isinstance(part, dict) and part.get("type") in _TEXT_PARTS:
        part = part.get("text", part.get("refusal"))
        if not isinstance(part, str):
            raise LineError(_must_be(part, f"{name}.text", "a string"))
    elif isinstance(part, dict) and "type" not in part:
        raise LineError(f"'{name}.type' is missing")
    elif not isinstance(part, str):
        raise LineError(
            f"'{name}' is not text. Images, audio and files are not replayed, "
            "because the server would fetch them: remove this part or this line"
        )
    return {"type": "text", "text": part}


def _time(record: Mapping[str, Any], unit: str | None, *, is_mooncake: bool) -> float | None:
    name = next((name for name in _TIMES if record.get(name) is not None), None)
    if name is None:
        return None
    value = record[name]
    if isinstance(value, str) and "-" in value:
        try:
            moment = datetime.fromisoformat(value.replace("Z", "+00:00"))
            return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
        except ValueError:
            pass
    if type(value) not in (int, float) or not 0 <= value < _MAX_TIME:
        raise LineError(f"'{name}' must be a number of 0 or more, or an ISO 8601 date and time")
    first, last = _EPOCH_SECONDS
    if value >= last:  # since 1970, in milliseconds or a finer unit
        while value >= last:
            value /= 1000
        return value
    # Mooncake counts milliseconds from the trace's start, and logs count seconds since 1970.
    if unit is None and is_mooncake == (value >= first):
        raise LineError(f"'{name}' could be in seconds or milliseconds: give --time-unit s or ms")
    return value * SECONDS[unit or ("ms" if is_mooncake else "s")]


def _at(record: Any, place: str) -> Any:
    """None if nothing is there. Proxies often log a body as a string of JSON."""
    for key in filter(None, place.split(".")):
        record = record.get(key) if isinstance(record, dict) else None
        if isinstance(record, str) and record.startswith("{"):
            try:
                record = json.loads(record)
            except (ValueError, RecursionError):
                raise LineError(f"'{key}' holds a string that is not valid JSON") from None
    return record


def _optional(body: Mapping[str, Any], name: str, kind: type, at: str) -> Any:
    value = body.get(name)
    if value is not None and not isinstance(value, kind):
        raise LineError(_must_be(value, at + name, _KINDS[kind]))
    return value


def _count(value: Any, name: str, low: int, high: int = MAX_TOKENS) -> int:
    if type(value) not in (int, float) or not low <= value <= high or value % 1:
        raise LineError(_must_be(value, name, f"a whole number from {low} to {high:,}"))
    return int(value)


def _must_be(value: Any, name: str, kind: str) -> str:
    return f"'{name}' is missing" if value is None else f"'{name}' must be {kind}"
