"""This module runs every check that applies to a device, and gathers the results as plain data."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from vllm_kvslice import settings as env
from vllm_kvslice.check import attention, cuda, gaudi, setup, tuning, writes
from vllm_kvslice.check.flags import Flags
from vllm_kvslice.check.model import Layers
from vllm_kvslice.check.outcome import Finding, attempt
from vllm_kvslice.tools import device as devices
from vllm_kvslice.tools.padded import Case

_TIMING = "chunk sizes at full size"


@torch.inference_mode()
def build(
    device: str,
    flags: Flags,
    timed: Case | None,
    progress: Callable[[list[str]], Iterable[str]] = iter,
    required: Sequence[str] = (),
    layers: Layers | None = None,
) -> dict[str, Any]:
    """Run the checks and return the report.

    Gaudi's chunk sizes are compared on the request `timed`. If that is None, nothing is timed.
    """
    settings = env.load()
    report: dict[str, Any] = {
        "versions": setup.versions(),
        "device": {"type": device, "name": devices.name(device)},
        "kernels": setup.kernels(),
        "engine": asdict(flags),
        "settings": setup.setting_rows(settings, device, flags),
        "paths": list(map(asdict, setup.paths(settings, device, flags, bool(timed), layers))),
    }
    timings: list[tuning.Timing] = []

    def time_chunk_sizes() -> Finding:
        assert timed is not None
        try_causal = attempt(partial(gaudi.causal_statistics, in_use=True)).passed
        timings.extend(tuning.time_candidates(timed, settings, try_causal=try_causal))
        wrong = sum(timing.ms is None for timing in timings)
        request = f"query {timed.query_len} on context {timed.context_len}"
        return Finding(wrong == 0, f"{wrong} of {len(timings)} candidates wrong for {request}")

    if device == "hpu":
        checks = gaudi.checks(settings.causal_tiles) | attention.checks(device)
        checks |= {_TIMING: time_chunk_sizes} if timed else {}
    else:
        # A CUDA server never uses the tile kernel that `attention` would check there.
        checks = writes.checks(device)
        checks |= cuda.checks() if device == "cuda" else attention.checks(device)
    findings = {name: attempt(checks[name]) for name in progress(list(checks))}

    report["checks"] = [{"name": name, **asdict(finding)} for name, finding in findings.items()]
    report["unmet"] = _unmet(required, report)
    report["passed"] = all(finding.passed for finding in findings.values()) and not report["unmet"]
    if device == "hpu":
        # Slicing still works if these two fail: we then advise against causal tiles, and the
        # server's self-test guards fp8.
        needed = set(findings) - {"causal statistics", "fp8"}
        report["timings"] = [asdict(timing) for timing in timings]
        report["export"] = tuning.exports(timings, passed=all(findings[n].passed for n in needed))
    return report


def _unmet(required: Sequence[str], report: dict[str, Any]) -> dict[str, str]:
    """Return each required name that is not active, with the reason."""
    states = {path["key"]: (path["active"], path["why"]) for path in report["paths"]}
    states["kernels"] = report["kernels"]["loaded"], report["kernels"]["why"]
    is_attached, why_not = states["plugin"]
    absent = False, "this device has no such path" if is_attached else why_not
    found = {name: states.get(name, absent) for name in required}
    return {name: why for name, (is_active, why) in found.items() if not is_active}
