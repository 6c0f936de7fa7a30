"""This module checks the fields of a trace's line.

An error names a field but never quotes its value.
"""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

MAX_TOKENS = 2**24

_KINDS = {list: "a list", dict: "an object", str: "a string", bool: "true or false"}
_DIGITS = re.compile(r"[0-9]{1,20}(\.[0-9]+)?")


class LineError(Exception):
    """A line cannot be read. The reader adds the file's name and the line's number."""


def lookup(record: Any, path: str) -> Any:
    """Follow a dotted path, also into JSON held in a string, as proxies often log a body.

    The result is None if nothing is there. A string that is not valid JSON stays a string.
    """
    for key in filter(None, path.split(".")):
        record = record.get(key) if isinstance(record, dict) else None
        if isinstance(record, str) and record.lstrip().startswith("{"):
            try:
                record = json.loads(record)
            except (ValueError, RecursionError):
                continue
    return record


def optional(body: Mapping[str, Any], name: str, kind: type, prefix: str) -> Any:
    value = body.get(name)
    if value is not None and not isinstance(value, kind):
        raise must_be(value, prefix + name, _KINDS[kind])
    return value


def numeric(value: Any) -> float:
    """Return a number, which some exports write as a string. Anything else is NaN."""
    if isinstance(value, str) and _DIGITS.fullmatch(value):
        return float(value)
    return value if type(value) in (int, float) else math.nan


def count(value: Any, name: str, low: int, high: int = MAX_TOKENS) -> int:
    if not low <= (number := numeric(value)) <= high or number % 1:
        raise must_be(value, name, f"a whole number from {low} to {high:,}")
    return int(number)


def must_be(value: Any, name: str, kind: str) -> LineError:
    return LineError(f"'{name}' is missing" if value is None else f"'{name}' must be {kind}")
