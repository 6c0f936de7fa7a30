"""All that knows one of vLLM's attention backends.

An adapter subclasses the backend, its impl and its metadata builder, and keeps the backend's name,
which vLLM tests for in many places. It says how to read the backend's layer and metadata, and how
to hand the rest of a step back. `impl.py` and `builder.py` hold what all adapters do alike.
"""

from typing import Any

from vllm_kvslice.backends.cuda.support.verdicts import Support


def is_adapter(cls: type) -> bool:
    """False for a class that vLLM or a model derives from one of ours."""
    return cls.__module__.startswith(f"{__name__}.")


def support_of(layer: Any) -> Support | None:
    """The verdicts on one of vLLM's layers, or None if no adapter serves it."""
    from vllm_kvslice.backends.cuda import private

    impl = private.impls(layer)[0]
    return impl.kvslice_support(layer) if hasattr(impl, "kvslice_support") else None
