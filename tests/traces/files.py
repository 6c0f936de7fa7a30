"""Small traces for the tests."""

import json

PRIVATE = "my private words"
CHAT = {"messages": [{"role": "user", "content": PRIVATE}]}


def mooncake(ids, **fields):
    """A line whose last block has 100 tokens."""
    line = {"timestamp": 0, "input_length": 512 * len(ids) - 412, "output_length": 4}
    return line | {"hash_ids": ids} | fields


def save(path, lines):
    """`lines` are records, or the file's bytes."""
    if not isinstance(lines, bytes):
        lines = "".join(json.dumps(line) + "\n" for line in lines).encode()
    path.write_bytes(lines)
    return path
