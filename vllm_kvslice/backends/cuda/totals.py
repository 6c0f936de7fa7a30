"""Carries the keys that a planner counts on the GPU to the metrics, without waiting for it."""

from functools import cache

import torch

from vllm_kvslice import metrics


def kv_totals(device: torch.device) -> torch.Tensor | None:
    """int64 [2] on the device, to which a step adds the keys attended to and the keys read.

    None if this step or this rank does not count.
    """
    if not metrics.counts():
        return None
    totals = _totals(device)
    totals.is_stale = True
    return totals.on_device


class _Totals:
    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):  # `publish` runs outside it.
            self.on_device = torch.zeros(2, dtype=torch.int64, device=device)
            self.on_host = torch.zeros(2, dtype=torch.int64, pin_memory=device.type == "cuda")
        self.published, self.is_stale = [0, 0], False

    def publish(self) -> None:
        """Publish the last copy that has arrived, which is at most a step or two behind."""
        if self.is_stale:
            self.on_host.copy_(self.on_device, non_blocking=True)
            self.is_stale = False
        arrived = self.on_host.tolist()
        if arrived != self.published:
            metrics.count_kv_tokens(*(a - b for a, b in zip(arrived, self.published, strict=True)))
            self.published = arrived


@cache
def _totals(device: torch.device) -> _Totals:
    totals = _Totals(device)
    metrics.after_each_step(totals.publish)
    return totals
