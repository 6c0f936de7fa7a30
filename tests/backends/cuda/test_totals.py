"""When the keys that the planner counts on the device reach the metrics."""

from unittest import mock

import pytest
import torch

from vllm_kvslice import metrics
from vllm_kvslice.backends.cuda import totals

pytestmark = pytest.mark.vllm
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def steps(count, device="cpu"):
    """Each attends to 5 keys and reads 2."""
    device = torch.device(device)
    for _ in range(count):
        with metrics.step(1, ""):
            totals.count_this_step(device)
            totals.on_device(device).add_(torch.tensor([5, 2], device=device))


def empty_step():
    with metrics.step(0, ""):
        pass


def test_a_busy_engine_publishes_rarely_but_lags_by_at_most_64_steps(published):
    for count in range(1, 200):
        steps(1)
        assert count - 64 <= sum(read for _, read in published) / 2 <= count
    assert len(published) <= 200 / 32


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("count", [1, 32, 33, 64])
@pytest.mark.parametrize("end", [empty_step, metrics.read])
def test_the_totals_are_whole_when_the_traffic_ends(published, device, count, end):
    for run in (1, 2):
        steps(count, device)
        if device == "cuda":
            torch.cuda.synchronize()
        end()
        assert [*map(sum, zip(*published, strict=True))] == [5 * count * run, 2 * count * run]


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_copy_blocks_only_if_the_gpu_has_no_work(published, monkeypatch, is_busy):
    monkeypatch.setattr(totals, "_is_busy", lambda device: is_busy)
    with mock.patch.object(torch.Tensor, "copy_") as copy:
        steps(33)
        empty_step()
        empty_step()
    assert [call.kwargs["non_blocking"] for call in copy.call_args_list] == [True, is_busy]


@pytest.mark.gpu
def test_an_empty_step_leaves_a_running_gpu_alone(published):
    steps(1, "cuda")
    torch.cuda._sleep(2 * 10**9)
    empty_step()
    assert not published
    torch.cuda.synchronize()
    empty_step()
    assert published == [(5, 2)]
