import sys
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from vllm_kvslice import metrics
from vllm_kvslice.backends import metrics_hook
from vllm_kvslice.backends.hpu import steps


@pytest.mark.parametrize(
    ("rank", "result", "expected"),
    [
        (0, None, ["open 7", "model", "close"]),
        (1, None, ["open 0", "model", "close"]),
        (0, "pooled", ["open 7", "close", "open 0", "model", "close"]),
    ],
)
def test_a_step_is_counted_once_around_the_call_that_runs_it(monkeypatch, rank, result, expected):
    events = []

    class Wrapper:
        global_rank, worker = rank, SimpleNamespace(sample_tokens=lambda: events.append("model"))

        def execute_model(self, scheduler_output):
            return result

    @contextmanager
    def step(tokens, other_reason):
        events.append(f"open {tokens}")
        yield
        events.append("close")

    module = SimpleNamespace(WorkerWrapperBase=Wrapper)
    monkeypatch.setitem(sys.modules, "vllm.v1.worker.worker_base", module)
    monkeypatch.setattr(metrics, "step", step)
    steps.count("not_sliced")
    metrics_hook.count("not_sliced")
    wrapper = Wrapper()
    assert wrapper.execute_model(SimpleNamespace(total_num_scheduled_tokens=7)) == result
    wrapper.sample_tokens()
    assert events == expected
