"""This module copies the planner's key counts from the GPU to the metrics, asynchronously."""

from functools import cache

import torch

from vllm_kvslice import metrics

# A copy in every step would slow a CPU-bound server.
STEPS_PER_COPY = 32


def on_device(device: torch.device) -> torch.Tensor:
    """Return the int64 [2] to which every plan adds the keys attended to and the keys read.

    CUDA graphs hold its address, so it is the same tensor in warm-up as for real requests.
    """
    return _totals(_indexed(device)).on_device


def count_this_step(device: torch.device) -> None:
    """Start counting. Call this in each step of real requests, before its plan is made."""
    totals = _totals(_indexed(device))
    if not totals.has_begun:
        totals.on_device.zero_()  # Discard what the warm-up has counted.
        totals.has_begun = True
        metrics.after_each_step(totals.after_step)
        metrics.on_flush(totals.flush)


def _indexed(device: torch.device) -> torch.device:
    is_current = device.index is None and device.type == "cuda"
    return torch.device("cuda", torch.cuda.current_device()) if is_current else device


class _Totals:
    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):  # The copies run outside inference mode.
            self.on_device = torch.zeros(2, dtype=torch.int64, device=device)
            self.on_host = torch.zeros(
                2, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda"
            )
        self.published, self.steps, self.has_begun = [0, 0], 0, False

    def after_step(self) -> None:
        """Publish the previous copy, which has arrived by now, and start the next."""
        self.steps += 1
        if self.steps % STEPS_PER_COPY == 0:
            self._publish()
            self.on_host.copy_(self.on_device, non_blocking=True)

    def flush(self) -> None:
        self.on_host.copy_(self.on_device)
        self._publish()

    def _publish(self) -> None:
        arrived = self.on_host.tolist()
        if arrived != self.published:
            metrics.count_kv_tokens(*(a - b for a, b in zip(arrived, self.published, strict=True)))
            self.published = arrived


_totals = cache(_Totals)
