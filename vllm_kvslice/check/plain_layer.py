"""This module builds one attention layer as a server would, to judge it and time its decodes."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from vllm_kvslice import plugin
from vllm_kvslice import settings as env
from vllm_kvslice.backends.cuda.adapters import support_of
from vllm_kvslice.backends.cuda.support.speed import DecodeTimes
from vllm_kvslice.backends.cuda.support.verdicts import DECODE, TITLES, Support, Verdict
from vllm_kvslice.check.flags import Flags
from vllm_kvslice.settings import Settings
from vllm_kvslice.tools.engine_config import configure

_DEVICE = "cuda:0"
_LONGEST_MODEL = 2**20  # A smaller limit would refuse a server's --max-model-len.


def judge(
    settings: Settings, flags: Flags, is_timed: bool
) -> tuple[dict[str, Verdict], DecodeTimes | None]:
    # Decode attention is timed even where it is off, for those who consider switching it on.
    with mock.patch.dict(os.environ, {env.DECODE: "1"} if is_timed else {}):
        config, layer = build(flags)
        if (found := support_of(layer)) is None:
            name = layer.get_attn_backend().get_name()
            refused = Verdict(False, f"the plugin has no adapter for the {name} backend")
            return dict.fromkeys(TITLES, refused), None
        times = _time(config, layer, found) if is_timed and found.allows(DECODE) else None
    support = Support(settings, found.engine, found.kind)
    if times:
        support = times.judge(support)
    return dict(support.verdicts), times


@contextmanager
def model(flags: Flags) -> Iterator[str]:
    """Yield a folder with the config of a Llama that has these heads."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": flags.dtype,
        "hidden_size": flags.heads * flags.head_size,
        "num_attention_heads": flags.heads,
        "num_key_value_heads": flags.kv_heads,
        "max_position_embeddings": max(flags.max_model_len, _LONGEST_MODEL),
    }
    with tempfile.TemporaryDirectory(prefix="kvslice-") as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder


def build(flags: Flags) -> tuple[Any, Any]:
    """Return vLLM's config, and a layer on the backend that vLLM picks."""
    plugin.register()
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.attention import Attention
    from vllm.utils.torch_utils import set_default_torch_dtype

    heads, size = flags.heads, flags.head_size
    arguments = [
        *("--skip-tokenizer-init", f"--dtype={flags.dtype}", f"--block-size={flags.block_size}"),
        *(f"--kv-cache-dtype={flags.cache_dtype}", f"--max-model-len={flags.max_model_len}"),
        f"--max-num-batched-tokens={flags.max_num_batched_tokens}",
        f"--max-num-seqs={min(flags.max_num_batched_tokens, 256)}",
    ]
    attention = {"backend": flags.backend, "flash_attn_version": flags.flash_attention}
    arguments += ["--attention-config", json.dumps({k: v for k, v in attention.items() if v})]
    with model(flags) as folder:
        config = configure(folder, arguments)
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        options = {"cache_config": config.cache_config, "prefix": "layers.0.attn"}
        options |= {"per_layer_sliding_window": flags.window}
        return config, Attention(heads, size, size**-0.5, flags.kv_heads, **options)


def _time(config: Any, layer: Any, support: Support) -> DecodeTimes | None:
    """Time the decodes. Return None if they fail their self-check, which another check reports."""
    from vllm.config import set_current_vllm_config

    from vllm_kvslice.backends.cuda import private

    device, kind, backend = torch.device(_DEVICE), support.kind, layer.get_attn_backend()
    with set_current_vllm_config(config):
        order = private.settle_cache_layout(config, backend)
        layer.to(device)
        spec = private.cache_spec(layer, config)
        shape = 1, kind.kv_heads, spec.block_size, 2 * kind.head_size
        layer.kv_cache = torch.empty_permuted(shape, order, dtype=spec.dtype, device=device)
        builder = backend.get_builder_cls()(spec, [layer.layer_name], config, device)
        return builder.time_decodes(kind) if builder.verdicts_on(layer).allows(DECODE) else None
