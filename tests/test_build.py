"""setup.py on the machines that users have, and what the distributions hold."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.test_machine_code import cuobjdump

ROOT = Path(__file__).parents[1]
SOURCES = ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "LICENSE")


def build(tree, kind, **variables):
    code = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("KVSLICE_", "CUDA_"))}
    return subprocess.run(
        [sys.executable, "-c", code],
        cwd=tree,
        env=environment | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    tree = tmp_path_factory.mktemp("checkout")
    for name in SOURCES:
        shutil.copy(ROOT / name, tree)
    for name in ("csrc", "vllm_kvslice"):
        shutil.copytree(ROOT / name, tree / name, ignore=shutil.ignore_patterns("__pycache__"))
    done = build(tree, "sdist")
    assert done.returncode == 0, done.stdout
    return next((tree / "dist").glob("*.tar.gz"))


@pytest.fixture
def tree(sdist, tmp_path):
    with tarfile.open(sdist) as archive:
        archive.extractall(tmp_path, filter="data")
    return next(tmp_path.iterdir())


def files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def test_the_sdist_has_every_source_and_no_binary(tree):
    assert files(tree / "csrc") == files(ROOT / "csrc")
    assert not list(tree.rglob("*.so"))


def test_without_a_compiler_it_is_pure_python_and_requires_neither_torch_nor_vllm(tree):
    assert "without the CUDA kernels" in build(tree, "wheel", PATH=str(tree), CXX="").stdout
    with zipfile.ZipFile(next((tree / "dist").glob("*-py3-none-any.whl"))) as wheel:
        names = wheel.namelist()
        metadata = wheel.read(next(n for n in names if n.endswith("METADATA"))).decode()
    required = [line for line in metadata.splitlines() if line.startswith("Requires-Dist")]
    always = [line.split()[1] for line in required if "extra" not in line]
    assert always == ["aiohttp", "packaging", "rich"]
    data = {str(path.relative_to(ROOT)) for path in (ROOT / "vllm_kvslice").rglob("*.yaml")}
    assert data and data <= set(names)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"KVSLICE_BUILD_CUDA": "1", "PATH": "/nowhere", "CXX": ""}, "no C++ compiler"),
        ({"CXX": "no-such-compiler"}, "CXX='no-such-compiler' names no program"),
        ({"KVSLICE_BUILD_CUDA": "maybe"}, "KVSLICE_BUILD_CUDA='maybe' is not valid"),
        ({"KVSLICE_LINE_INFO": "yes"}, "KVSLICE_LINE_INFO='yes' is not valid"),
    ],
)
def test_a_demand_that_cannot_be_met_stops_the_build(tree, variables, message):
    done = build(tree, "wheel", **variables)
    assert done.returncode and message in done.stdout


@pytest.mark.skipif(not Path("/usr/bin/g++").exists(), reason="needs the system's C++ compiler")
def test_vllms_own_nvcc_is_used_and_its_errors_are_not_swallowed(tree):
    for source in (tree / "csrc").rglob("*.c[up]*"):
        source.write_text("#error broken on purpose\n")
    done = build(
        tree, "wheel", PATH="/usr/bin:/bin", KVSLICE_CUDA_ARCHS="8.0", CXX="ccache g++ -O2"
    )
    assert done.returncode and "broken on purpose" in done.stdout
    assert "/nvidia/cu13/bin/nvcc" in done.stdout or Path("/usr/bin/nvcc").exists()
    assert not list(tree.rglob("*.whl"))


@pytest.mark.skipif(not Path("/usr/bin/g++").exists(), reason="needs the system's C++ compiler")
def test_a_build_compiles_only_what_has_changed(tree):
    shutil.rmtree(tree / "csrc")
    (tree / "csrc").mkdir()
    for name in ("first", "second"):
        (tree / f"csrc/{name}.h").write_text("")
        (tree / f"csrc/{name}.cpp").write_text(f'#include "{name}.h"\n')

    def compiled(architectures="8.0"):
        done = build(tree, "wheel", KVSLICE_CUDA_ARCHS=architectures, KVSLICE_BUILD_CUDA="1")
        assert done.returncode == 0, done.stdout
        return sorted(re.findall(r"compiling csrc/(\w+)", done.stdout))

    assert compiled() == ["first", "second"]
    (tree / "csrc/second.h").write_text("// changed\n")
    assert compiled() == ["second"]
    assert compiled("9.0") == ["first", "second"]


@pytest.mark.skipif(not Path("/usr/bin/g++").exists(), reason="needs the system's C++ compiler")
def test_line_information_is_kept_only_on_request(tree):
    shutil.rmtree(tree / "csrc")
    (tree / "csrc").mkdir()
    (tree / "csrc/kernel.cu").write_text("__global__ void clear(int* x) { *x = 0; }\n")

    def has_lines(**variables):
        done = build(tree, "wheel", KVSLICE_CUDA_ARCHS="8.0", KVSLICE_BUILD_CUDA="1", **variables)
        assert done.returncode == 0, done.stdout
        return ".debug_line" in cuobjdump("--dump-elf", next(tree.glob("build/**/_C.abi3.so")))

    assert not has_lines() and has_lines(KVSLICE_LINE_INFO="1")
