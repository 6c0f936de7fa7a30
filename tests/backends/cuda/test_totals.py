"""When the keys that the planner counts on the device reach the metrics."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from vllm_kvslice import metrics
from vllm_kvslice.backends import metrics_hook
from vllm_kvslice.backends.cuda import totals

pytestmark = pytest.mark.vllm


@pytest.fixture
def device():
    return "cpu"


@pytest.fixture
def step(monkeypatch, published, device):
    """Runs one step through our hook. Each of its tokens attends to 5 keys and reads 2."""
    device = torch.device(device)
    keys = torch.tensor([5, 2], device=device)

    class Wrapper:
        global_rank = 0

        def execute_model(self, scheduled):
            for _ in range(scheduled.total_num_scheduled_tokens):
                totals.count_this_step(device)
                totals.on_device(device).add_(keys)

    monkeypatch.setattr("vllm.v1.worker.worker_base.WorkerWrapperBase", Wrapper)
    metrics_hook.count("")
    return lambda tokens, finished=(): Wrapper().execute_model(
        SimpleNamespace(total_num_scheduled_tokens=tokens, finished_req_ids=set(finished))
    )


def test_a_busy_engine_publishes_rarely_but_lags_by_at_most_64_steps(step, published):
    for count in range(1, 200):
        step(1)
        assert count - 64 <= sum(read for _, read in published) / 2 <= count
    assert len(published) <= 200 / 32


def test_no_copy_blocks_while_requests_are_running(step):
    with mock.patch.object(torch.Tensor, "copy_") as copy:
        for _ in range(32):
            step(1, finished=["one of many"])
            step(0)
    assert [call.kwargs for call in copy.call_args_list] == [{"non_blocking": True}] * 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("count", [1, 31, 32, 64])
@pytest.mark.parametrize("has_a_server", [False, True])
def test_the_totals_are_whole_when_the_traffic_ends(step, published, device, count, has_a_server):
    """After a stop token, async scheduling has already queued one more step on the GPU."""
    for run in (1, 2):
        for _ in range(count - 1):
            step(1)
        if device == "cuda":
            torch.cuda._sleep(10**8)
        step(1)
        step(0, finished=["the last"]) if has_a_server else metrics.read()
        assert [*map(sum, zip(*published, strict=True))] == [5 * count * run, 2 * count * run]
