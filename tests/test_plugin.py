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


def test_imports_point_down():
    levels = {"settings": 0, "log": 0, "errors": 0, "ops": 1, "slicing": 2, "backends": 3}
    for path in PACKAGE.rglob("*.py"):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imports_of(path):
            top, inner, *_ = f"{name}.".split(".")
            assert top not in ("vllm", "vllm_gaudi") or part == "backends", (path, name)
            if top == "vllm_kvslice" and inner != "__version__":
                assert levels.get(inner, 4) <= levels.get(part, 4), (path, name)
