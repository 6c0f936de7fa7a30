"""Raises a ValueError that names an argument whose type does not match its annotation."""

import functools
import inspect
from collections.abc import Callable
from numbers import Integral, Real
from types import UnionType
from typing import Any, TypeVar, cast, get_args, get_origin

from vllm_kvslice.ops._checks import require

_Op = TypeVar("_Op", bound=Callable[..., Any])
_ABSTRACT = {int: Integral, float: Real, bool: Integral}  # Torch accepts NumPy's numbers too.


def _require_types(signature: inspect.Signature, args: Any, kwargs: Any) -> None:
    for name, value in signature.bind(*args, **kwargs).arguments.items():
        annotation = signature.parameters[name].annotation
        options = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
        allowed = [get_origin(option) or option for option in options]
        require(
            isinstance(value, tuple(_ABSTRACT.get(kind, kind) for kind in allowed)),
            f"{name} must be of type {allowed[0].__name__}, not {type(value).__name__}",
        )


def naming_wrong_types(op: _Op) -> _Op:
    """Check the types only after the op raises, which keeps the fast path cheap."""
    signature = inspect.signature(op)

    @functools.wraps(op)
    def checked(*args: Any, **kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except (AttributeError, IndexError, RuntimeError, TypeError):
            _require_types(signature, args, kwargs)
            raise

    return cast(_Op, checked)
