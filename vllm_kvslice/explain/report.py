"""This module asks vLLM about a model, and gathers the answer as plain data."""

import json
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from vllm_kvslice import backends, formats, ops
from vllm_kvslice import settings as env
from vllm_kvslice.backends.cuda.support.verdicts import SLICE, TITLES, VARIABLES, WRITE, Verdict
from vllm_kvslice.errors import UserError
from vllm_kvslice.explain import failures, memory, mocked
from vllm_kvslice.explain.gpus import GPUS, Gpu
from vllm_kvslice.explain.layers import all_off, verdict
from vllm_kvslice.settings import Settings
from vllm_kvslice.slicing.policy import resolve
from vllm_kvslice.tools import attachment, process
from vllm_kvslice.tools import device as devices

Layers = list[dict[str, Any]]
_ANY_BATCH = 8192  # The batch size does not decide whether a device slices at all.


def build(
    model: str,
    gpu_name: str | None,
    flags: Sequence[str],
    device: str | None = None,
    caches: Sequence[str] = (),
) -> dict[str, Any]:
    """Return the report, or raise a UserError if the server would not start.

    Under "caches", the report has vLLM's answer for each of those cache types.
    """
    settings = env.load()
    device = (
        "cuda" if gpu_name else devices.pick("cpu" if settings.cpu else device, for_server=True)
    )
    if device == "cuda":
        settings = replace(settings, cpu=False)
    obstacle = attachment.obstacle(settings, device, needs_kernels=not gpu_name)
    if obstacle and device == "cpu" and env.read(env.CPU):
        raise UserError(f"the server would not start: it needs our CPU platform, but {obstacle}")
    gpu_bytes = None
    if device == "cuda":
        gpu = GPUS[gpu_name] if gpu_name else _this_gpu()
        answer, name, gpu_bytes = _ask(model, flags, gpu, obstacle, caches), gpu.name, gpu.memory
    elif settings.cpu:
        answer, name = _ask(model, flags, None, None, ()), "the CPU"
    else:  # vLLM cannot build layers for an absent device, so a mocked H100 supplies their shapes.
        flags = ["--block-size=128", *flags] if device == "hpu" else flags  # vllm-gaudi's default
        answer = _ask(model, flags, GPUS["H100"], obstacle or "it needs CUDA", ())
        name = "Gaudi" if device == "hpu" else "the CPU"
    if error := answer.get("error"):
        if obstacle and obstacle not in error:
            error += f" (The plugin is inactive because {obstacle}.)"
        raise UserError(error)
    layers = answer["layers"]
    if device != "cuda":
        _without_cuda(layers, settings, device, answer["engine"].get("own_mask"), obstacle)
    elif obstacle:
        layers = answer["layers"] = [layer | {"paths": all_off(obstacle)} for layer in layers]
    if gpu_bytes and (cause := memory.shortage(answer, gpu_bytes)):
        answer["notes"].append(f"The server would probably not start: {cause}.")
    return {
        "model": model,
        "device": {"type": device, "name": name, "memory": gpu_bytes},
        "vllm": ".".join(map(str, backends.vllm_release())),
        **answer,
        "summary": _summary(layers, obstacle),
        "notes": [*_notes(device, gpu_name), *answer["notes"]],
        "export": _exports(layers, device),
    }


def _this_gpu() -> Gpu:
    gpu = torch.cuda.get_device_properties(0)
    return Gpu(gpu.name, (gpu.major, gpu.minor), gpu.total_memory, gpu.multi_processor_count)


def _ask(
    model: str, flags: Sequence[str], gpu: Gpu | None, obstacle: str | None, caches: Sequence[str]
) -> dict[str, Any]:
    """Run `probe.ask` in a child process that has the server's environment."""
    if backends.vllm_release() < backends.OLDEST_VLLM:  # The mock does not fit such a release.
        if name := next((name for name in formats.COMPACT if name in " ".join(flags)), None):
            return {"error": f"this vLLM is too old for --kv-cache-dtype {name}"}
        return {"layers": [], "engine": {}, "notes": [], "caches": {}}
    environment = dict(mocked.ENVIRONMENT)
    if gpu and env.load().cpu:
        environment[env.CPU] = "0"
    if attachment.version("vllm-gaudi"):
        environment["VLLM_PLUGINS"] = "kvslice"  # vllm-gaudi's own plugins need the card.
    with tempfile.TemporaryDirectory(prefix="kvslice-") as folder:
        environment["VLLM_CACHE_ROOT"] = folder  # vLLM must not keep what it learns on a mock.
        (file := Path(folder, "probe.json")).write_text(json.dumps([gpu, obstacle, caches]))
        command = [sys.executable, "-m", "vllm_kvslice.explain.probe", str(file), model, *flags]
        with process.child(command, environment) as (child, log_file):
            status = child.wait()
            if not isinstance(answer := json.loads(file.read_text()), dict):
                cause = f"its process ended with status {status}; log: {log_file}"
                raise UserError(failures.no_answer(model, cause))
    return answer


def _without_cuda(
    layers: Layers, settings: Settings, device: str, own_mask: str | None, obstacle: str | None
) -> None:
    """Give every layer the verdict on sliced prefill, the only path on Gaudi and the CPU."""

    def slicing(each: Settings) -> Verdict:
        mode = env.gaudi_mode() if device == "hpu" else env.GaudiMode()
        if reason := obstacle or resolve(each, mode, _ANY_BATCH)[1]:
            return Verdict(False, reason)
        if device == "hpu" and own_mask:
            return Verdict(False, f"the model has a mask of its own: {own_mask}")
        if device == "hpu":
            return Verdict(None, "it runs if the card passes a self-test at start-up")
        return Verdict(True, "it is on for long prefills that have a context")

    paths = all_off(obstacle or "it needs CUDA")
    paths[SLICE] = verdict(slicing(settings), slicing(replace(settings, slice_enabled=True)))
    for layer in layers:
        layer.pop("flash_attention", None)
        layer["paths"] = paths
        if obstacle or not settings.cpu:
            layer["backend"] = None


def _titles(layers: Layers, key: str) -> list[str]:
    """Return the titles of the paths that are "active", or "available", in any layer."""
    return [
        title
        for name, title in TITLES.items()
        if any(layer["paths"][name][key] is not False for layer in layers)
    ]


def _summary(layers: Layers, obstacle: str | None) -> str:
    active, available = _titles(layers, "active"), _titles(layers, "available")
    if not available:
        reasons = dict.fromkeys(layer["paths"][SLICE]["reason"] for layer in layers)
        cause = obstacle or " and ".join(reasons) or "it has no attention layer"
        return f"The plugin does nothing for this model here, because {cause}."
    text = f"In this environment the plugin would use: {', '.join(active) or 'nothing'}."
    if more := [title for title in available if title not in active]:
        return f"{text} With the settings below, it would also use: {', '.join(more)}."
    if available == [TITLES[WRITE]]:
        return f"{text} None of its options applies, so expect no gain in speed."
    return text


def _exports(layers: Layers, device: str) -> dict[str, str]:
    """Return the variables that switch on every path that this model can use."""
    # Layers on a compact cache need no variable, unless one has switched a path off.
    layers = [
        layer
        for layer in layers
        if "compact" not in layer or _titles([layer], "available") != _titles([layer], "active")
    ]
    usable = [name for name in VARIABLES if TITLES[name] in _titles(layers, "available")]
    if device != "cuda":
        buckets = {env.STRATEGY: "pad"} if device == "hpu" else {}
        return buckets | {env.SLICE_ENABLED: "1"} if usable else {}
    overridden = [VARIABLES[name] for name in usable if env.read(VARIABLES[name]) is False]
    if SLICE in usable and env.read(env.SLICE_ENABLED) is False:
        overridden.append(env.PREFILL)
    return dict.fromkeys((env.FAST, *overridden), "1") if usable else {}


def _notes(device: str, gpu_name: str | None) -> list[str]:
    if device == "cpu":
        return [f"To ask about a GPU, add --gpu {'|'.join(GPUS)}."]
    loaded, reason = ops.extension_status()
    if gpu_name and not loaded:
        return [f"This assumes that the server has the CUDA kernels. Here, {reason}."]
    return []
