"""This hook tells the metrics where each step of real requests begins and ends on Gaudi.

vllm-gaudi's `execute_model` only stores the scheduler's output and returns None. The model runs in
the `sample_tokens` call that follows. Warm-up uses neither method of vLLM's worker wrapper.
"""

from functools import wraps
from typing import Any

from vllm_kvslice import metrics


def count(other_reason: str) -> None:
    """Count each step. Tokens that no prefill reports are decodes, and get `other_reason`."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    execute = WorkerWrapperBase.execute_model
    if hasattr(execute, "is_counted"):
        return

    @wraps(execute)
    def execute_model(wrapper: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        # Every rank of an engine sees the same tokens, so only the first counts them.
        tokens = 0 if wrapper.global_rank else scheduler_output.total_num_scheduled_tokens
        result = execute(wrapper, scheduler_output, *args, **kwargs)
        if result is None:
            wrapper._kvslice_tokens = tokens
        else:  # A pooling model runs inside `execute_model`.
            with metrics.step(tokens, other_reason):
                pass
        return result

    def sample_tokens(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        with metrics.step(vars(wrapper).pop("_kvslice_tokens", 0), other_reason):
            return wrapper.worker.sample_tokens(*args, **kwargs)

    execute_model.is_counted = True  # type: ignore[attr-defined]
    WorkerWrapperBase.execute_model, WorkerWrapperBase.sample_tokens = execute_model, sample_tokens
