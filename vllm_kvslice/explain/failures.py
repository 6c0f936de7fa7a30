"""This module tells errors that a real server would also raise from failures of our mocked GPU."""

import dis
import traceback
from pathlib import Path

# These packages validate a model's files and the flags. An error from torch or from a kernel
# library says more about the mock.
_VALIDATORS = ("vllm", "vllm_kvslice.backends", "transformers", "huggingface_hub")
_REFUSALS = (ValueError, NotImplementedError, AssertionError, OSError)


def is_refusal(error: BaseException) -> bool:
    """Return True if a validation raised the error on purpose, and False if an operation failed."""
    error = _unwrapped(error)
    if hasattr(error, "errors"):  # pydantic has found a value of the wrong type or range.
        return True
    trace = error.__traceback__
    if trace is None or not isinstance(error, _REFUSALS):
        return False
    while trace.tb_next:
        trace = trace.tb_next
    # Most assertions are about vLLM's own state, which we mock. But one with a `%` checks that the
    # tensor-parallel size divides a dimension.
    if isinstance(error, AssertionError) and " % " not in str(traceback.extract_tb(trace)[0].line):
        return False
    frame = trace.tb_frame
    is_raised = dis.opname[frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
    module = f"{frame.f_globals.get('__name__')}."
    return is_raised and module.startswith(tuple(f"{package}." for package in _VALIDATORS))


def describe(error: BaseException, model: str) -> str:
    """Return the error as one line for the user."""
    error = _unwrapped(error)
    last = traceback.extract_tb(error.__traceback__)[-1]
    text = error.errors()[0]["msg"] if hasattr(error, "errors") else str(error)
    text = " ".join(text.split())
    if is_refusal(error):
        return f"vLLM cannot set up {model}: {text or last.line}"
    place = f"{Path(last.filename).name}:{last.lineno}"
    return no_answer(model, f"{type(error).__name__} at {place}: {text or last.line}")


def _unwrapped(error: BaseException) -> BaseException:
    """Return the original error if pydantic has wrapped one from a config's validator."""
    inner = error.errors()[0].get("ctx", {}).get("error") if hasattr(error, "errors") else None
    return _unwrapped(inner) if isinstance(inner, BaseException) else error


def no_answer(model: str, cause: str) -> str:
    return (
        f"explain has no answer for {model}: it failed to build it under a mocked GPU ({cause}). "
        "If `vllm serve` runs it, please report this as a fault of vllm_kvslice."
    )
