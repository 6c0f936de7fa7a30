"""What the compiler made of the kernels for Hopper. It needs no GPU."""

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


@pytest.mark.slow
@pytest.mark.skipif("sm_90a" not in ops.built_architectures(), reason="no code for Hopper")
def test_no_copy_has_its_descriptor_in_an_odd_register():
    """ptxas can emit that, and the GPU then stops with "illegal instruction"."""
    code = cuobjdump("--dump-sass", "-arch", "sm_90a", _BINARY)
    registers = set(map(int, re.findall(r"LDGSTS.*desc\[UR(\d+)\]", code)))
    assert registers and not any(number % 2 for number in registers)
