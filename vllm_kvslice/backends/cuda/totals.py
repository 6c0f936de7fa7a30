"""Carries the keys that the planner counts on the GPU to the metrics, without waiting for it."""

from functools import cache

import torch

from vllm_kvslice import metrics


def on_device(device: torch.device) -> torch.Tensor:
    """int64 [2], to which every plan adds the keys attended to and the keys read.

    CUDA graphs hold its address, so it is the same tensor in warm-up as for real requests.
    """
    return _totals(_indexed(device)).on_device


def count_this_step(device: torch.device) -> None:
    """Call this in a step of real requests, before it plans."""
    totals = _totals(_indexed(device))
    if not totals.has_begun:
        totals.on_device.zero_()  # Start-up is not traffic.
        totals.has_begun = True
        metrics.after_each_step(totals.publish)
    totals.is_stale = True


def _indexed(device: torch.device) -> torch.device:
    is_current = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if is_current else device


class _Totals:
    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):  # `publish` runs outside it.
            self.on_device = torch.zeros(2, dtype=torch.int64, device=device)
            self.on_host = torch.zeros(
                2, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda"
            )
        self.published, self.has_begun, self.is_stale = [0, 0], False, False

    def publish(self) -> None:
        """Publish the last copy that has arrived, which is at most a step or two behind."""
        if self.is_stale:
            self.on_host.copy_(self.on_device, non_blocking=True)
            self.is_stale = False
        arrived = self.on_host.tolist()
        if arrived != self.published:
            metrics.count_kv_tokens(*(a - b for a, b in zip(arrived, self.published, strict=True)))
            self.published = arrived


_totals = cache(_Totals)
