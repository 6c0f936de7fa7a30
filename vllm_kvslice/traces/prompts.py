"""This module turns a logged OpenAI or Anthropic request into bodies for vLLM's /tokenize."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from vllm_kvslice.traces.fields import LineError, must_be, optional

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


def of(body: Mapping[str, Any], prefix: str) -> list[Any]:
    """Return each prompt as token ids or as a body. Errors put `prefix` before a field's name."""
    if body.get("messages") is not None:
        return [_chat(body, prefix)]
    given = body["prompt"]
    prompts = [given] if _is_prompt(given) else given
    if not (isinstance(prompts, list) and prompts and all(map(_is_prompt, prompts))):
        raise must_be(
            given, f"{prefix}prompt", "text, token ids or a list of either, and not empty"
        )
    special = optional(body, "add_special_tokens", bool, prefix) is not False
    return [
        {"prompt": each, "add_special_tokens": special} if isinstance(each, str) else each
        for each in prompts
    ]


def _is_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return set(map(type, value)) == {int} and min(value) >= 0
    return isinstance(value, str) and value != ""


def _chat(body: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    if not isinstance(body["messages"], list) or not body["messages"]:
        raise LineError(f"'{prefix}messages' must be a list, and not empty")
    chat = {name: optional(body, name, kind, prefix) for name, kind in _CHAT_FIELDS.items()}
    tools = chat["tools"] or optional(body, "functions", list, prefix) or []
    chat["tools"] = [_tool(each) for each in tools] or None
    chat["messages"] = []
    if system := body.get("system"):
        chat["messages"].append({"role": "system", "content": _text(system, f"{prefix}system")})
    for index, message in enumerate(body["messages"]):
        chat["messages"] += _messages(message, f"{prefix}messages[{index}]")
    return {name: value for name, value in chat.items() if value is not None}


def _tool(tool: Any) -> Any:
    """Wrap one of Anthropic's tools, or of OpenAI's older `functions`, as an OpenAI tool."""
    if not isinstance(tool, dict) or "function" in tool or "name" not in tool:
        return tool
    function = {key: tool[key] for key in ("name", "description", "parameters") if key in tool}
    if "input_schema" in tool:
        function["parameters"] = tool["input_schema"]
    return {"type": "function", "function": function}


def _messages(message: Any, name: str) -> Iterator[dict[str, Any]]:
    """Yield a message in OpenAI's format, where each tool result is a message of its own."""
    if not isinstance(message, dict):
        raise LineError(f"'{name}' must be an object")
    if not isinstance(role := message.get("role"), str):
        raise must_be(role, f"{name}.role", "a string")
    kept = {key: message[key] for key in _MESSAGE_FIELDS if message.get(key) is not None}
    content = message.get("content")
    if not isinstance(content, list):
        is_only_calls = content is None and role == "assistant"
        yield kept | {"content": None if is_only_calls else _text(content, f"{name}.content")}
        return
    texts, calls = [], []
    for index, part in enumerate(content):
        place = f"{name}.content[{index}]"
        match part:
            case {"type": "tool_use"}:
                call = {"name": part.get("name"), "arguments": json.dumps(part.get("input", {}))}
                calls.append({"id": part.get("id"), "type": "function", "function": call})
            case {"type": "tool_result"}:
                result = _text(part.get("content") or "", f"{place}.content")
                yield {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": result}
            case {"type": "thinking" | "redacted_thinking"}:
                kept["reasoning"] = optional(part, "thinking", str, f"{place}.") or ""
            case _:
                texts.append(_text_part(part, place))
    if texts or not content or role == "assistant":
        yield kept | {"content": texts} | ({"tool_calls": calls} if calls else {})


def _text(content: Any, name: str) -> str | list[dict[str, str]]:
    if isinstance(content, list):
        return [_text_part(part, f"{name}[{index}]") for index, part in enumerate(content)]
    if not isinstance(content, str):
        raise must_be(content, name, "a string or a list of parts")
    return content


def _text_part(part: Any, name: str) -> dict[str, str]:
    """Build a new part, because any other key of the logged one could make vLLM fetch media."""
    if isinstance(part, dict) and part.get("type") in _TEXT_PARTS:
        part = part.get("text", part.get("refusal"))
        if not isinstance(part, str):
            raise must_be(part, f"{name}.text", "a string")
    elif isinstance(part, dict) and "type" not in part:
        raise LineError(f"'{name}.type' is missing")
    elif not isinstance(part, str):
        raise LineError(
            f"'{name}' is not text, a tool call or a tool result. Nothing else is replayed, "
            "because the server would fetch images, audio and files: remove this part or this line"
        )
    return {"type": "text", "text": part}
