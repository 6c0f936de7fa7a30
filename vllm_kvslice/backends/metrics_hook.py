"""Tells the metrics where each step of real requests begins and ends, on any device.

The scheduler's steps reach a worker through vLLM's wrapper. Profiling, warm-up, graph capture and
the dummy steps of data parallelism do not, so none of them is counted.
"""

from functools import wraps
from typing import Any

from vllm_kvslice import metrics


def count(other_reason: str) -> None:
    """`other_reason` labels the tokens that no path has reported."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    execute = WorkerWrapperBase.execute_model
    if hasattr(execute, "is_counted"):
        return

    @wraps(execute)
    def execute_model(wrapper: Any, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        if wrapper.global_rank:  # Every rank of an engine sees the same tokens.
            return execute(wrapper, scheduler_output, *args, **kwargs)
        tokens = scheduler_output.total_num_scheduled_tokens
        with metrics.step(tokens, other_reason):
            output = execute(wrapper, scheduler_output, *args, **kwargs)
        # Traffic ends with such a step. Other empty steps come while a pipeline is busy.
        if not tokens and scheduler_output.finished_req_ids:
            metrics.flush()
        return output

    execute_model.is_counted = True  # type: ignore[attr-defined]
    WorkerWrapperBase.execute_model = execute_model
