"""A vLLM plugin for faster attention: shared prefixes, decodes, cache writes and sliced prefill.

Importing it imports neither torch nor vLLM; `ops` and `sliced_attention` load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm_kvslice import ops
    from vllm_kvslice.slicing.attention import sliced_attention

__version__ = "0.2.0"
__all__ = ["__version__", "ops", "sliced_attention"]


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module("vllm_kvslice.ops")
    if name == "sliced_attention":
        return import_module("vllm_kvslice.slicing.attention").sliced_attention
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
