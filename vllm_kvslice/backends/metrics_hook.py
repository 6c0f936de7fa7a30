"""This hook tells the metrics where each step of real requests begins and ends.

The scheduler's steps reach a worker through vLLM's wrapper. Profiling, warm-up, graph capture and
the dummy steps of data parallelism bypass it, so they are not counted.
"""

from functools import wraps
from typing import Any

from vllm_kvslice import metrics


def count(other_reason: str) -> None:
    """Count each step. Tokens that no path reports get the label `other_reason`."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    execute = WorkerWrapperBase.execute_model
    if hasattr(execute, "is_counted"):
        return

    @wraps(execute)
    def execute_model(wrapper: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        if wrapper.global_rank:  # All ranks see the same tokens, so only the first counts them.
            return execute(wrapper, scheduler_output, *args, **kwargs)
        tokens = scheduler_output.total_num_scheduled_tokens
        with metrics.step(tokens, other_reason):
            output = execute(wrapper, scheduler_output, *args, **kwargs)
        # An empty step that finishes requests means that the engine is going idle. Other empty
        # steps occur while a pipeline is busy, when a flush would stall it.
        if not tokens and scheduler_output.finished_req_ids:
            metrics.flush()
        return output

    execute_model.is_counted = True  # type: ignore[attr-defined]
    WorkerWrapperBase.execute_model = execute_model
