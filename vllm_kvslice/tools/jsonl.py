"""This module reads JSON Lines files.

An error names the line but never quotes it, because prompts are private.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vllm_kvslice.errors import UserError

_CSV_ROW = re.compile(r'[\w"][^{]*[,;\t]')


def objects(path: Path, data: bytes, needs: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each line's number and object. `needs` tells a user with a CSV file what to provide."""
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = data.decode(encoding, "replace").encode()
    is_first = True
    for number, line in enumerate(data.splitlines(), 1):
        try:
            if not (text := line.decode("utf-8-sig").strip()):
                continue
            if isinstance(record := json.loads(text), dict):
                is_first = False
                yield number, record
                continue
            cause = "it is not a JSON object. Each line must hold one object"
        except UnicodeDecodeError:
            cause = "it is not UTF-8 text. Unpack the file, or save it as UTF-8"
        except json.JSONDecodeError as error:
            if is_first and _CSV_ROW.match(text):
                raise UserError(f"{path} looks like CSV, not JSON Lines. {needs}") from None
            if is_first and text == "[":
                raise UserError(f"{path} is a JSON array. Convert it with jq -c '.[]'") from None
            cause = (
                f"it is not valid JSON at column {error.colno} ({error.msg.removesuffix(' at')}). "
                "Each line must hold one whole object"
            )
        except (ValueError, RecursionError):
            cause = "its JSON is nested too deeply, or has a number that is too long"
        raise UserError(f"{path}, line {number}: {cause}")
