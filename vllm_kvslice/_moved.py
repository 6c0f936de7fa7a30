"""Keeps each module that has moved importable under its released name."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    f"vllm_kvslice.{old}": f"vllm_kvslice.{new}"
    for old, new in {
        "backends.bench_client": "bench.client",
        "backends.cuda.peers": "bench.peers",
        "backends.cuda.sliced": "backends.cuda.paths.slice",
        "backends.hpu.policy": "slicing.policy",
        "bench.device": "tools.device",
        "server": "tools.server",
        "variants": "tools.variants",
    }.items()
}


class Finder:
    """Both names give the same module object, so patching one patches the other."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])
