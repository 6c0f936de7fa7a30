"""The memory that one layer's prefill attention holds on one rank. Pure Python.

It counts the tensors that are alive at once when nothing is fused. FusedSDPA's own workspace is
not known, and neither the weights nor the KV cache are counted.
"""

import json
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vllm_kvslice.errors import UserError
from vllm_kvslice.slicing.plan import Kind, Plan

_BF16, _FP32 = 2, 4
_MAX_CONFIG_BYTES = 2**24


@dataclass(frozen=True)
class Heads:
    """One rank's share of an attention layer."""

    query: int
    kv: int
    size: int


def input_bytes(heads: Heads, batch: int, query_len: int, context_len: int) -> int:
    """The query, and the keys and values that vllm-gaudi gathers from the cache."""
    vectors = query_len * heads.query + 2 * (context_len + query_len) * heads.kv
    return batch * vectors * heads.size * _BF16


def peak_bytes(heads: Heads, plan: Plan, batch: int = 1) -> int:
    """The inputs, the masks, the output and what is held on the way to it."""
    row, key = (batch * count * heads.size for count in (heads.query, heads.kv))
    held = input_bytes(heads, batch, plan.query_len, plan.context_len)
    if plan.tiles[0].kind is Kind.UNSLICED:
        mask = batch * plan.query_len * (plan.context_len + plan.query_len)
        copies = 1 if len(plan.tiles) == 1 else 2  # Several calls' outputs are joined.
        return held + (mask + copies * plan.query_len * row) * _BF16
    if plan.context_len == 0:
        return held + plan.query_len * row * _BF16
    rows, keys = (max(sizes) for sizes in zip(*(tile.shape for tile in plan.tiles), strict=True))
    every_row = plan.query_len * row * (_BF16 + _FP32)  # a contiguous query, and its running sum
    # The tile's output and that without its empty rows; the old sum scaled, and the new sum.
    one_merge = rows * row * 2 * (_BF16 + _FP32)
    return held + every_row + one_merge + 2 * keys * key * _BF16 + plan.mask_bytes(batch)


def read_heads(model: str, ranks: int) -> Heads:
    """From a config.json, a folder that holds one, or a model on the Hugging Face hub."""
    path = _config_path(model)
    with path.open("rb") as file:
        text = file.read(_MAX_CONFIG_BYTES)
    try:
        config = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a model's config.json: {error}") from None
    if isinstance(config, dict):
        config = config.get("text_config") or config
    if not isinstance(config, dict):
        raise UserError(f"{path} is not a model's config.json: it holds no JSON object")

    def number(name: str, default: int | None = None) -> int:
        value: Any = default if config.get(name) is None else config[name]
        if type(value) is not int or value < 1:
            raise UserError(f"{path} needs a whole number above 0 as {name}, not {value!r}")
        return value

    heads = number("num_attention_heads")
    if heads % ranks:
        raise UserError(f"--tensor-parallel-size {ranks} does not divide the model's {heads} heads")
    if config.get("kv_lora_rank"):  # MLA expands the cache to one key and value for each head.
        size = number("qk_nope_head_dim") + number("qk_rope_head_dim")
        return Heads(heads // ranks, heads // ranks, size)
    size = number("head_dim", None if config.get("head_dim") else number("hidden_size") // heads)
    return Heads(heads // ranks, max(number("num_key_value_heads", heads) // ranks, 1), size)


def _config_path(model: str) -> Path:
    path = Path(model)
    if path.exists():
        return path / "config.json" if path.is_dir() else path
    if model.count("/") != 1 or model[0] in "./~" or model.endswith(".json"):
        raise UserError(f"--model {model}: there is no such file or folder")
    if not find_spec("huggingface_hub"):
        raise UserError(f"--model {model} is not a local path, and huggingface_hub is missing")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # Which classes it raises depends on its release.
        raise UserError(
            f"--model {model} is not a local path, and its config.json could not be downloaded "
            f"({type(error).__name__})"
        ) from None
