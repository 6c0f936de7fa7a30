"""This package holds all the code that knows a particular attention backend of vLLM's.

An adapter subclasses the backend, its impl and its metadata builder. It keeps the backend's name,
because vLLM tests for that name in many places. It says how to read the backend's layer and
metadata, and how to hand part of a step back. `impl.py` and `builder.py` hold what adapters share.
"""

from typing import Any

from vllm_kvslice.backends import compact_refusal
from vllm_kvslice.backends.cuda.support.verdicts import Support


def is_adapter(cls: type) -> bool:
    """Return whether this class is ours, and not one that vLLM or a model derives from ours."""
    return cls.__module__.startswith(f"{__name__}.")


def support_of(layer: Any) -> Support | None:
    """Return the verdicts on one of vLLM's layers, or None if no adapter serves it."""
    from vllm_kvslice.backends.cuda import private

    impl = private.impls(layer)[0]
    return impl.kvslice_support(layer) if hasattr(impl, "kvslice_support") else None


def require_served(support: Support) -> Support:
    """Return `support`, or stop start-up if a path that these layers need is off."""
    if cause := support.unserved():
        raise compact_refusal(support.kind.format.name, cause)
    return support
