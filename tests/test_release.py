"""The checks that a release must pass."""

import os
import re
import subprocess
import sys
import zipfile
from importlib.util import find_spec

import pytest

from tests.processes import ROOT
from vllm_kvslice import __version__

TORCHS = ["libtorch_cpu.so", "libtorch_cuda.so", "libcudart.so.13"]
needs_auditwheel = pytest.mark.skipif(not find_spec("auditwheel"), reason="needs auditwheel")


def test_the_changelog_describes_this_version():
    assert __version__ in re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)


def audit(folder, libraries):
    """Run `make audit` on a wheel whose binary needs `libraries`, which the loader can find."""

    def link(name, *flags):
        command = ["g++", "-shared", "-fPIC", "-o", name, "main.cpp", *flags]
        subprocess.run(command, cwd=folder, check=True)

    (folder / "main.cpp").write_text('#include <cstdio>\nvoid greet() { puts("hello"); }\n')
    for name in libraries:
        link(name, f"-Wl,-soname,{name}")
    link("_C.abi3.so", "-Wl,--no-as-needed", *libraries)
    (folder / "build/dist").mkdir(parents=True)
    with zipfile.ZipFile(folder / "build/dist/toy-1-cp310-abi3-linux_x86_64.whl", "w") as wheel:
        wheel.write(folder / "_C.abi3.so", "toy/_C.abi3.so")
        wheel.writestr("toy-1.dist-info/WHEEL", "Tag: cp310-abi3-linux_x86_64\n")
        wheel.writestr("toy-1.dist-info/RECORD", "toy/_C.abi3.so,,\n")
    # The tools are this environment's, so make must not install them.
    tools = [f"BUILDER={sys.prefix}", f"--assume-old={sys.prefix}/.tools"]
    return subprocess.run(
        ["make", "--file", ROOT / "Makefile", *tools, "audit"],
        cwd=folder,
        env={"PATH": os.environ["PATH"], "LD_LIBRARY_PATH": str(folder)},
        capture_output=True,
        text=True,
    )


@needs_auditwheel
def test_the_audit_tags_a_wheel_and_copies_none_of_torchs_libraries_into_it(tmp_path):
    done = audit(tmp_path, TORCHS)
    assert done.returncode == 0, done.stderr
    with zipfile.ZipFile(next(tmp_path.glob("dist/*manylinux*.whl"))) as wheel:
        assert [name for name in wheel.namelist() if ".so" in name] == ["toy/_C.abi3.so"]


@needs_auditwheel
def test_the_audit_refuses_a_wheel_that_needs_another_library(tmp_path):
    done = audit(tmp_path, [*TORCHS, "libother.so.1"])
    assert done.returncode and "libother.so.1" in done.stderr
    assert not list(tmp_path.glob("dist/*.whl"))
