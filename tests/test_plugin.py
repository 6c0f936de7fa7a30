"""What loading the plugin may and may not do, each in a process of its own."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

import vllm_kvslice

PACKAGE = Path(vllm_kvslice.__file__).parent


def python(code, **variables):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_import_and_a_disabled_plugin_touch_neither_torch_nor_vllm():
    code = (
        "import sys; from vllm_kvslice import plugin; plugin.register(); "
        "print(plugin.platform(), {'torch', 'vllm'} & set(sys.modules))"
    )
    off = {"VLLM_KVSLICE_ENABLED": "0", "VLLM_KVSLICE_CPU": "1", "VLLM_KVSLICE_LAYOUT": "bad"}
    assert python(code, **off).stdout == "None set()\n"


@pytest.mark.vllm
def test_vllm_loads_it_twice_without_starting_cuda():
    code = (
        "import torch, vllm.envs, vllm.plugins, vllm_kvslice.plugin; "
        "vllm.plugins.load_general_plugins(); vllm_kvslice.plugin.register(); vllm_kvslice.ops; "
        "print(vllm.envs.VLLM_HPU_FSDPA_SLICE_CHUNK_SIZE, torch.cuda.is_initialized())"
    )
    assert python(code, VLLM_HPU_FSDPA_SLICE_CHUNK_SIZE="8K").stdout.endswith("8192 False\n")


def test_a_bad_value_stops_the_start():
    done = python("import vllm_kvslice.plugin as p; p.register()", VLLM_KVSLICE_LAYOUT="tiled")
    assert done.stderr.endswith(
        "VLLM_KVSLICE_LAYOUT='tiled' is not valid. Allowed: flash or paged.\n"
    )


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


# Each may import what stands on an earlier line, and nothing beside it on its own line.
LEVELS = [
    ["errors", "formats", "limits", "log", "temporary_folders", "__version__"],
    ["settings"],
    ["metrics", "ops"],
    ["slicing"],
    ["backends"],
    ["backends.cpu", "backends.cuda", "backends.hpu"],
    ["plugin", "tools"],
    ["servers", "traces"],
    ["bench", "check", "evaluation", "explain"],
    ["cli"],
    ["__init__", "__main__"],
]
LEVEL_OF = {part: level for level, parts in enumerate(LEVELS) for part in parts}
# The benchmarks time vLLM's own kernels, and `check` and `explain` have vLLM build layers.
# Its flags are read by its own parser.
MAY_IMPORT_VLLM = (
    *("backends.", "bench.peers", "check.plain_layer"),
    *("explain.engine", "explain.mocked", "explain.survey", "explain.weights"),
    *("tools.engine_config", "servers.server_arguments"),
)


def part_of(module):
    return max((part for part in LEVEL_OF if f"{module}.".startswith(f"{part}.")), key=len)


def test_imports_point_down_and_never_sideways():
    for path in PACKAGE.rglob("*.py"):
        module = ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
        for name in imports_of(path):
            top, _, inner = name.partition(".")
            if top in ("vllm", "vllm_gaudi"):
                assert module.startswith(MAY_IMPORT_VLLM), (module, name)
            if top == "vllm_kvslice" and part_of(inner) != part_of(module):
                assert LEVEL_OF[part_of(inner)] < LEVEL_OF[part_of(module)], (module, name)
