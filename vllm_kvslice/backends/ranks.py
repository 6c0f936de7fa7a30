"""This module lets a server's workers exchange their measurements, so that all decide alike."""

from typing import Any

import torch


def gather(config: Any, own: Any) -> list[Any]:
    """Return every rank's `own`, in the same order on each rank. All ranks must call this."""
    from vllm.distributed import get_dp_group, get_pp_group, get_tp_group

    groups = [get_tp_group(), get_pp_group()]
    # Under elastic expert parallelism, the replicas start at different times and cannot wait.
    groups += [] if config.parallel_config.enable_elastic_ep else [get_dp_group()]
    found = [own]
    for group in (group for group in groups if group.world_size > 1):
        parts: list[Any] = [None] * group.world_size
        torch.distributed.all_gather_object(parts, found, group.cpu_group)
        found = [each for part in parts for each in part]
    return found
