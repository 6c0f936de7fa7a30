"""This module reads a model's attention sizes from its config, for `kvslice plan`."""

import json
import sys
import tempfile
from contextlib import redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from vllm_kvslice.backends.hpu.memory import Heads
from vllm_kvslice.errors import UserError

_MAX_CONFIG_BYTES = 2**24


class Layers(NamedTuple):
    heads: Heads  # The head counts are for one tensor-parallel rank.
    window: int | None
    has_global: bool  # This is true if any layer has no sliding window.


def read(model: str, ranks: int, trust_remote_code: bool = False) -> Layers:
    """Read the sizes from a config.json, a folder that holds one, or a Hugging Face model."""
    path = Path(model)
    if not path.exists() and (model.count("/") != 1 or model[0] in "./~" or path.suffix == ".json"):
        raise UserError(f"--model {model}: there is no such file or folder")
    if not find_spec("vllm"):
        raise UserError("--model needs vLLM to read the config, and it is not installed")
    with tempfile.TemporaryDirectory(prefix="kvslice-") as folder, redirect_stdout(sys.stderr):
        is_copied = path.is_file() or (path.is_dir() and not trust_remote_code)
        # vLLM accepts only a folder, and rejects a byte order mark, so it gets a clean copy of the
        # config.
        if is_copied:
            config = _json_in(path / "config.json" if path.is_dir() else path)
            Path(folder, "config.json").write_text(json.dumps(config))
        try:
            whole = _unsharded_layers(folder if is_copied else model, trust_remote_code)
        except Exception as error:  # Each model's config class raises its own exceptions.
            cause = " ".join(str(error).replace(folder, model).split()) or type(error).__name__
            raise UserError(f"vLLM cannot read the config of {model}: {cause}") from None
    query, kv, size = whole.heads.query, whole.heads.kv, whole.heads.size
    if not all(type(each) is int and each > 0 for each in (query, kv, size, whole.window or 1)):
        raise UserError(
            f"{model} has no valid attention layer: {whole.heads}, window {whole.window}"
        )
    if query % ranks:
        raise UserError(f"--tensor-parallel-size {ranks} does not divide the model's {query} heads")
    if kv % ranks and ranks % kv:
        raise UserError(f"--tensor-parallel-size {ranks} cannot split the model's {kv} KV heads")
    return whole._replace(heads=Heads(query // ranks, max(kv // ranks, 1), size))


def _json_in(path: Path) -> Any:
    with path.open("rb") as file:
        text = file.read(_MAX_CONFIG_BYTES)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a model's config.json: {error}") from None


def _unsharded_layers(model: str, trust_remote_code: bool) -> Layers:
    """Return the whole model's attention sizes, before tensor parallelism divides the heads."""
    from vllm.config import model as readers
    from vllm.transformers_utils.config import get_config, get_hf_text_config

    config = get_config(model, trust_remote_code)
    text = get_hf_text_config(config)
    base = readers.ModelArchConfigConvertorBase
    sizes = readers.MODEL_ARCH_CONFIG_CONVERTORS.get(config.model_type, base)(
        config, text
    ).convert()
    query = sizes.total_num_attention_heads
    heads = Heads(query, sizes.total_num_kv_heads, sizes.head_size)
    # MLA's prefill expands the cache to one key and value for each head.
    if sizes.is_deepseek_mla and hasattr(text, "qk_nope_head_dim"):
        heads = Heads(query, query, text.qk_nope_head_dim + text.qk_rope_head_dim)
    window, kinds = getattr(text, "sliding_window", None), getattr(text, "layer_types", None)
    if not window or (kinds and "sliding_attention" not in kinds):
        return Layers(heads, None, True)
    return Layers(heads, window, "full_attention" in (kinds or ()))
