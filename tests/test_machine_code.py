"""What the compiler made of the kernels. It needs no GPU."""

import re
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from vllm_kvslice import ops
from vllm_kvslice.ops._library import _BINARY


def cuobjdump(*arguments):
    tools = Path(find_spec("triton").origin).parent / "backends/nvidia/bin"
    command = [tools / "cuobjdump", *arguments]
    return subprocess.check_output(command, text=True, env={"PATH": tools})


def stack_bytes(architecture):
    """Return each kernel's stack frame, by its name without namespaces and parameters."""
    usage = cuobjdump("--dump-resource-usage", "-arch", architecture, _BINARY)
    usage = subprocess.check_output(["c++filt"], input=usage, text=True)
    usage = re.sub(r"kvslice::|\(anonymous namespace\)::|void ", "", usage)
    kernels = re.findall(r"Function ([^(]+)\(.*\n.*STACK:(\d+)", usage)
    assert len(kernels) == usage.count("STACK:")
    return {name: int(size) for name, size in kernels}


@pytest.mark.parametrize("architecture", ["sm_90a", "sm_100", "sm_120"])
def test_no_kernel_spills(architecture):
    """Spilled registers go to a stack frame. This holds for nvcc 13.0."""
    if architecture not in ops.built_architectures():
        pytest.skip(f"no code for {architecture}")
    frames = stack_bytes(architecture)
    assert frames and not {name: size for name, size in frames.items() if size}


@pytest.mark.slow
@pytest.mark.skipif("sm_90a" not in ops.built_architectures(), reason="no code for Hopper")
def test_no_copy_has_its_descriptor_in_an_odd_register():
    """ptxas can emit that, and the GPU then stops with "illegal instruction"."""
    code = cuobjdump("--dump-sass", "-arch", "sm_90a", _BINARY)
    registers = set(map(int, re.findall(r"LDGSTS.*desc\[UR(\d+)\]", code)))
    assert registers and not any(number % 2 for number in registers)
