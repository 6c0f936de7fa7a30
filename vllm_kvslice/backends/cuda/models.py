"""This module finds the models that the plugin must leave entirely to vLLM.

The models under `vllm.models` have code for particular hardware. Most of them look past the
`Attention` layer: they read the backend's metadata, test its class, or write its cache themselves.
An adapter would break such code or switch it off, so only the packages listed here get one.
"""

from typing import Any

# These use attention only by calling the layer, or check the cache's type before they touch it.
PLAIN_PACKAGES = ("beam", "minicpm5_moe", "mistral", "nemotron_h", "qwen3_5")


def obstacle(config: Any) -> str | None:
    """Return why the layers of this engine's model, or of its draft model, must stay vLLM's."""
    if config is None or config.model_config is None:  # A layer is being built outside an engine.
        return None
    from vllm.model_executor.model_loader.utils import get_model_cls

    draft = getattr(config.speculative_config, "draft_model_config", None)
    for model in map(get_model_cls, filter(None, (config.model_config, draft))):
        for base in model.__mro__:
            parts = base.__module__.split(".")
            if parts[:2] == ["vllm", "models"] and parts[2] not in (*PLAIN_PACKAGES, "common"):
                return f"{model.__name__} works with the insides of vLLM's attention backend"
    return None
