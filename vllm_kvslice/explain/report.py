"""Asks vLLM about a model, and gathers the answer as plain data."""

import json
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from vllm_kvslice import backends, ops, settings
from vllm_kvslice.backends.cuda.support.verdicts import SLICE, TITLES, VARIABLES, WRITE, Verdict
from vllm_kvslice.errors import UserError
from vllm_kvslice.explain import failures, mocked
from vllm_kvslice.explain.gpus import GPUS, Gpu
from vllm_kvslice.explain.layers import verdict
from vllm_kvslice.settings import Settings
from vllm_kvslice.slicing.policy import resolve
from vllm_kvslice.tools import attachment, process
from vllm_kvslice.tools import device as devices

Layers = list[dict[str, Any]]
_Answer = tuple[Layers, dict[str, Any]]
_ANY_BATCH = 8192  # Whether a device slices at all does not depend on it.


def build(
    model: str, gpu_name: str | None, flags: Sequence[str], device: str | None = None
) -> dict[str, Any]:
    chosen = settings.load()
    device = "cuda" if gpu_name else devices.pick("cpu" if chosen.cpu else device, for_server=True)
    notes = _notes(device, gpu_name)
    if device == "cuda":
        gpu = GPUS[gpu_name] if gpu_name else _this_gpu()
        chosen = replace(chosen, cpu=False)
        obstacle = attachment.obstacle(chosen, device, needs_kernels=not gpu_name)
        is_too_old = backends.vllm_release() < backends.OLDEST_VLLM
        layers, engine = ([], {}) if is_too_old else _ask(model, flags, gpu, notes)
        name = gpu.name
    else:
        obstacle = attachment.obstacle(chosen, device)
        # Only the CPU platform can build layers without its device. The others borrow the shapes.
        flags = ["--block-size=128", *flags] if device == "hpu" else flags  # vllm-gaudi's default
        layers, engine = _ask(model, flags, None if chosen.cpu else GPUS["H100"], notes)
        _without_cuda(layers, chosen, device, engine["own_mask"])
        name = "Gaudi" if device == "hpu" else "the CPU"
    if obstacle:
        for layer in layers:
            layer["paths"] = dict.fromkeys(layer["paths"], verdict(*[Verdict(False, obstacle)] * 2))
    return {
        "model": model,
        "device": {"type": device, "name": name},
        "vllm": ".".join(map(str, backends.vllm_release())),
        "engine": engine,
        "layers": layers,
        "summary": summary(layers, obstacle),
        "notes": notes,
        "export": exports(layers, device),
    }


def _this_gpu() -> Gpu:
    gpu = torch.cuda.get_device_properties(0)
    return Gpu(gpu.name, (gpu.major, gpu.minor), gpu.total_memory, gpu.multi_processor_count)


def _ask(model: str, flags: Sequence[str], gpu: Gpu | None, notes: list[str]) -> _Answer:
    """The layers and the engine. What the answer lacks is added to `notes`."""
    environment = {settings.ENABLED: "1", settings.CPU: str(int(gpu is None))}
    environment |= mocked.ENVIRONMENT
    if attachment.version("vllm-gaudi"):  # Its plugins would change the layers, and need the card.
        environment["VLLM_PLUGINS"] = "kvslice"
    with tempfile.TemporaryDirectory(prefix="kvslice-") as folder:
        file = Path(folder, "answer.json")
        # vLLM must not keep what it learns on a mocked GPU.
        environment["VLLM_CACHE_ROOT"] = folder
        probe = [sys.executable, "-m", "vllm_kvslice.explain.probe", str(file), json.dumps(gpu)]
        command = [*probe, model, *flags]
        with process.child(command, environment) as (child, log_file):
            status = child.wait()
            if not file.exists():
                cause = f"its process ended with status {status}; log: {log_file}"
                raise UserError(failures.no_answer(model, cause))
        answer = json.loads(file.read_text())
    if "error" in answer:
        raise UserError(answer["error"])
    notes += answer["notes"]
    return answer["layers"], answer["engine"]


def _without_cuda(layers: Layers, chosen: Settings, device: str, own_mask: str | None) -> None:
    """Gaudi and the CPU have one path, and it is the same for all layers."""

    def slicing(each: Settings) -> Verdict:
        mode = settings.gaudi_mode() if device == "hpu" else settings.GaudiMode()
        if reason := resolve(each, mode, _ANY_BATCH)[1]:
            return Verdict(False, reason)
        if device == "hpu" and own_mask:
            return Verdict(False, f"the model has a mask of its own: {own_mask}")
        if device == "hpu":
            return Verdict(None, "it runs if the card passes a self-test at start-up")
        return Verdict(True, "it is on for long prefills that have a context")

    no_cuda = Verdict(False, "it needs CUDA")
    found = dict.fromkeys(TITLES, verdict(no_cuda, no_cuda))
    found[SLICE] = verdict(slicing(chosen), slicing(replace(chosen, slice_enabled=True)))
    for layer in layers:
        layer.pop("flash_attention", None)
        layer["paths"] = found
        if not chosen.cpu:
            layer["backend"] = None


def _titles(layers: Layers, key: str) -> list[str]:
    return [
        title
        for name, title in TITLES.items()
        if any(layer["paths"][name][key] is not False for layer in layers)
    ]


def _has_more(layers: Layers) -> bool:
    return _titles(layers, "available") != _titles(layers, "active")


def summary(layers: Layers, obstacle: str | None = None) -> str:
    active, available = _titles(layers, "active"), _titles(layers, "available")
    if not available:
        reasons = dict.fromkeys(layer["paths"][SLICE]["reason"] for layer in layers)
        cause = obstacle or " and ".join(reasons) or "it has no attention layer"
        return f"The plugin does nothing for this model here, because {cause}."
    text = f"In this environment the plugin would use: {', '.join(active) or 'nothing'}."
    if more := [title for title in available if title not in active]:
        return f"{text} The variables below add: {', '.join(more)}."
    if available == [TITLES[WRITE]]:
        return f"{text} None of its options applies, so expect no gain in speed."
    return text


def exports(layers: Layers, device: str) -> dict[str, str]:
    """The variables that switch on every path that this model can use."""
    # Layers on a compact cache need no variable, unless one has switched a path off.
    layers = [layer for layer in layers if "compact" not in layer or _has_more([layer])]
    usable = [name for name in VARIABLES if TITLES[name] in _titles(layers, "available")]
    if device != "cuda":
        buckets = {settings.STRATEGY: "pad"} if device == "hpu" else {}
        return buckets | {settings.SLICE_ENABLED: "1"} if usable else {}
    overridden = [VARIABLES[name] for name in usable if settings.read(VARIABLES[name]) is False]
    if SLICE in usable and settings.read(settings.SLICE_ENABLED) is False:
        overridden.append(settings.PREFILL)
    return dict.fromkeys((settings.FAST, *overridden), "1") if usable else {}


def _notes(device: str, gpu_name: str | None) -> list[str]:
    if device == "cpu":
        return [f"To ask about a GPU, add --gpu {'|'.join(GPUS)}."]
    loaded, reason = ops.extension_status()
    if gpu_name and not loaded:
        return [f"This assumes that the server has the CUDA kernels. Here, {reason}."]
    return []
