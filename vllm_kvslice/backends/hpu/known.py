"""This module lists the vllm-gaudi releases, models and metadata that are safe to slice.

A sliced step never builds vllm-gaudi's mask. It applies causality, padding and a window itself, so
a step stays unsliced if anything else could affect its mask. The module does not import torch.
"""

import re
from collections.abc import Iterable
from importlib import metadata
from typing import Any

from packaging.version import InvalidVersion, Version

TESTED_RELEASE = Version("0.26.0")

# These fields of a prefill's metadata do not affect the mask. `attn_bias` is not listed: if it is
# set, vllm-gaudi has built a special mask.
_PLAIN_FIELDS = frozenset(
    {
        "is_prompt",
        "block_size",
        "block_list",
        "window_block_list",
        "slot_mapping",
        "input_positions",
        "seq_lens_tensor",
        "context_lens_tensor",
        # Only the state-space layers of a hybrid model read these.
        "blocks_caching_range",
        "has_initial_states_p",
        "last_chunk_indices_p",
        "load_indices_tensor",
        "mamba_chunks_to_block_mapping",
        "padding_mask_flat",
        "prep_initial_states",
        "query_start_loc",
        "query_start_loc_p",
        "seqlens_offsets_for_blocks",
        "store_indices_tensor",
    }
)
# Each of these attributes of vLLM's model config marks a model with a special mask.
_OWN_MASKS = {
    "is_mm_prefix_lm": "an image's tokens attend to each other in both directions",
    "rswa_window": "it keeps the prompt visible beside a sliding window",
}
# A layer type or a module that is not listed here may have a special mask.
_PLAIN_LAYER_TYPES = frozenset(
    {"attention", "full_attention", "sliding_attention", "chunked_attention"}
    | {"hybrid", "hybrid_sliding"}
    | {"conv", "linear_attention", "mamba", "mlp", "moe", "dense"}  # These have no mask at all.
)
_PLAIN_MODULES = frozenset(
    {"Attention", "ChunkedLocalAttention", "MLAAttention", "HPUMLAAttention"}
    | {"EncoderOnlyAttention", "CrossAttention"}  # `startup` refuses these with a clearer reason.
)
# This matches the settings of sparse attention, and not those of sparse experts such as
# `decoder_sparse_step`.
_SPARSE_SETTING = re.compile(
    r"index_topk|indexer|sparse_?att|att\w*_sparse|blocksparse|sparse_config|dual_chunk_att"
)


def unknown_field(step: Any) -> str | None:
    """Return the first field of a step's metadata that is set and might change its mask."""
    fields = vars(step).items()
    return next((name for name, v in fields if v is not None and name not in _PLAIN_FIELDS), None)


def own_mask(model_config: Any, modules: Iterable[Any] = ()) -> str | None:
    """Describe how the model's mask may differ from a causal or windowed one, if it may.

    `modules` are vLLM's attention layers.
    """
    text_config = getattr(model_config, "hf_text_config", None)
    given = {name: value for name, value in getattr(text_config, "__dict__", {}).items() if value}
    kinds = [kind for kind in given.get("layer_types", ()) if kind not in _PLAIN_LAYER_TYPES]
    kinds += [name for module in modules if (name := type(module).__name__) not in _PLAIN_MODULES]
    found = [text for name, text in _OWN_MASKS.items() if getattr(model_config, name, None)]
    found += [f"its attention is sparse ({name})" for name in given if _SPARSE_SETTING.search(name)]
    found += [f"the plugin does not know its {kind} layers" for kind in kinds]
    return found[0] if found else None


def release_warning() -> str | None:
    """Return a warning if the installed vllm-gaudi is not the tested release."""
    try:
        found = Version(metadata.version("vllm-gaudi"))
    except (metadata.PackageNotFoundError, InvalidVersion):
        name = "This vllm-gaudi has no readable version, so it may be"
    else:
        if found.release == TESTED_RELEASE.release and not found.is_prerelease:
            return None
        name = f"vllm-gaudi {found} is"
    return (
        f"{name} outside the tested range, which is only {TESTED_RELEASE}. Prefill is sliced "
        "only if the self-test passes. Compare the answers with `kvslice eval`."
    )
