"""Builds csrc/ into one library on torch's stable ABI, against the torch that is installed.

It never imports torch and never asks a GPU. Without nvcc, a C++ compiler or a CUDA build of
torch, the package installs as pure Python. A compile error is never swallowed.

KVSLICE_BUILD_CUDA   0 skips the library; 1 makes it an error when it cannot be built
KVSLICE_CUDA_ARCHS   lists compute capabilities, such as "8.0 9.0"; the lowest and highest get PTX
KVSLICE_LINE_INFO    1 keeps the kernels' source lines, for Nsight Compute and compute-sanitizer
CUDA_HOME, CXX       name the CUDA toolkit and the C++ compiler
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ARCHITECTURES = "8.0 8.9 9.0 10.0 12.0"
TORCH_ABI = "0x020A000000000000"  # This is the stable ABI of torch 2.10.
# Object files are kept here between builds, because setuptools' own folder is new each time.
OBJECTS = Path("build/objects")
SITE_QUERY = "import sys; print(*sys.path, sep='\\n')"


class CannotBuild(Exception):
    """Something that the library needs is absent."""


@dataclass(frozen=True)
class Toolchain:
    nvcc: Path
    cuda: str  # This major version names the runtime library.
    torch: Path
    host_compiler: str


def switch(name: str) -> str:
    """Return a variable's value, which must be "0" or "1". It is empty if the variable is unset."""
    value = os.environ.get(name, "").strip()
    if value not in ("", "0", "1"):
        raise SystemExit(f"{name}={value!r} is not valid. Allowed: 0 or 1.")
    return value


def output_of(*command: str | Path, env: dict[str, str] | None = None) -> str:
    return subprocess.run(command, capture_output=True, text=True, env=env).stdout


def find_torch() -> Path:
    """Return the folder of the user's torch, which build isolation may hide from `sys.path`.

    pip builds with the user's own interpreter. uv and `build` use a fresh one, so the user's
    interpreter is then looked for on PATH, and in the checkout's .venv.
    """
    sites = [*sys.path, sysconfig.get_path("platlib")]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    for folder in [*os.get_exec_path(), ".venv/bin"]:
        python = Path(folder, "python")
        if python.exists() and not any(Path(site, "torch/include").is_dir() for site in sites):
            sites += output_of(python, "-c", SITE_QUERY, env=env).splitlines()
    for site in sites:
        if Path(site, "torch/include").is_dir():
            return Path(site, "torch").resolve()
    raise CannotBuild("torch is not installed; install vLLM first and activate its environment")


def find_toolchain() -> Toolchain:
    torch = find_torch()
    built_for = re.search(r"^cuda\b.*= '(\d+)", (torch / "version.py").read_text(), re.MULTILINE)
    if not built_for:
        raise CannotBuild(f"{torch} is not a CUDA build")
    if not (torch / "include/torch/csrc/stable/macros.h").exists():
        raise CannotBuild(f"{torch} is too old; the library needs torch 2.11 or later")
    # nvcc takes one program, so a launcher before it and flags after it are dropped.
    named = [word for word in shlex.split(os.environ.get("CXX", "")) if not word.startswith("-")]
    host_compiler = shutil.which(named[-1] if named else "g++")
    if named and not host_compiler:
        raise SystemExit(f"CXX={os.environ['CXX']!r} names no program.")
    if not host_compiler:
        raise CannotBuild("there is no C++ compiler")
    cuda = built_for[1]
    candidates = [
        os.environ.get("CUDA_HOME") and Path(os.environ["CUDA_HOME"], "bin/nvcc"),
        shutil.which("nvcc"),
        torch.parent / f"nvidia/cu{cuda}/bin/nvcc",  # vLLM's install brings this one.
        "/usr/local/cuda/bin/nvcc",
    ]
    for nvcc in map(Path, filter(None, candidates)):
        if nvcc.exists() and f"release {cuda}." in output_of(nvcc, "--version"):
            return Toolchain(nvcc, cuda, torch, host_compiler)
    raise CannotBuild(f"there is no nvcc for CUDA {cuda}, which torch was built with")


def architecture_flags(nvcc: Path) -> list[str]:
    requested = os.environ.get("KVSLICE_CUDA_ARCHS", "").strip()
    known = re.findall(r"compute_(\d+)", output_of(nvcc, "--list-gpu-arch"))
    wanted = [name.replace(".", "") for name in re.split(r"[\s,;]+", requested or ARCHITECTURES)]
    numbers = [number for number in wanted if number in known and int(number) >= 80]
    if requested and numbers != wanted:
        raise SystemExit(
            f"KVSLICE_CUDA_ARCHS={requested!r} is not valid. "
            f"Allowed: capabilities from 8.0 that {nvcc} knows, such as {ARCHITECTURES!r}."
        )
    ends = {min(numbers, key=int), max(numbers, key=int)}
    # Only the 90a target has wgmma. It runs only on Hopper, so PTX is built for plain 90.
    native = ["90a" if number == "90" else number for number in numbers]
    codes = [*((n, f"sm_{n}") for n in native), *((n, f"compute_{n}") for n in sorted(ends))]
    return [f"-gencode=arch=compute_{number},code={code}" for number, code in codes]


def compile_if_changed(command: list[str | Path], source: str) -> Path:
    """Return the object file. Compile it only if its command, a compiler or an input changed."""
    result = OBJECTS / (source.replace("/", "_") + ".o")
    rule, stamp = result.with_suffix(".d"), result.with_suffix(".stamp")

    def fingerprint() -> str:
        inputs = shlex.split(rule.read_text().replace("\\\n", "").partition(":")[2])
        programs = [word for word in command if os.path.isfile(word)]
        stats = [os.stat(path) for path in (*inputs, *programs)]
        return repr([command, [(each.st_size, each.st_mtime_ns) for each in stats]])

    with suppress(FileNotFoundError):
        if result.exists() and stamp.read_text() == fingerprint():
            return result
    stamp.unlink(missing_ok=True)
    print(f"compiling {source}", flush=True)
    subprocess.run([*command, "-MD", "-MF", rule, "-o", result], check=True)
    stamp.write_text(fingerprint())
    return result


class BuildLibrary(build_ext):
    def build_extension(self, ext: Extension) -> None:
        assert TOOLCHAIN is not None
        tools, target = TOOLCHAIN, Path(self.get_ext_fullpath(ext.name))
        for folder in (OBJECTS, target.parent):
            folder.mkdir(parents=True, exist_ok=True)
        packages = tools.torch.parent / "nvidia"
        flags = [
            *("-std=c++17", "-O3", "-ccbin", tools.host_compiler),
            "-Xcompiler=-fPIC,-fvisibility=hidden",
            *("-I", "csrc", "-isystem", tools.torch / "include"),
            *("-DUSE_CUDA", f"-DTORCH_TARGET_VERSION={TORCH_ABI}"),
        ]
        targets = architecture_flags(tools.nvcc)
        names = " ".join(flag.rpartition("=")[2] for flag in targets)
        flags.append(f'-DKVSLICE_ARCHITECTURES="{names}"')
        device_flags = ["-Xfatbin=-compress-all", *targets]
        if switch("KVSLICE_LINE_INFO") == "1":
            device_flags.append("-lineinfo")

        def compile_one(source: str) -> Path:
            extra = device_flags if source.endswith(".cu") else []
            return compile_if_changed([tools.nvcc, *flags, *extra, "-c", source], source)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, ext.sources))
        # The library needs no run path, because torch loads all three dependencies before it.
        folders = [
            tools.torch / "lib",
            packages / f"cu{tools.cuda}/lib",
            packages / "cuda_runtime/lib",
            tools.nvcc.resolve().parents[1] / "lib64",
        ]
        libraries = ["-ltorch_cpu", "-ltorch_cuda", f"-l:libcudart.so.{tools.cuda}"]
        link = [tools.host_compiler, "-shared", "-s", *objects, *(f"-L{path}" for path in folders)]
        subprocess.run([*link, *libraries, "-o", target], check=True)


def choose_toolchain() -> Toolchain | None:
    wanted = switch("KVSLICE_BUILD_CUDA")
    if wanted == "0":
        return None
    try:
        return find_toolchain()
    except CannotBuild as reason:
        if wanted == "1":
            raise SystemExit(f"vllm_kvslice: cannot build the CUDA kernels: {reason}") from None
        print(f"vllm_kvslice: installing without the CUDA kernels: {reason}", file=sys.stderr)
        return None


TOOLCHAIN = choose_toolchain()
SOURCES = [str(path) for suffix in ("cu", "cpp") for path in Path("csrc").rglob(f"*.{suffix}")]
# write.cu takes the longest to compile, so it starts first.
SOURCES.sort(key=lambda path: Path(path).name != "write.cu")
LIBRARY = Extension("vllm_kvslice.ops._C", SOURCES, py_limited_api=True)

setup(
    ext_modules=[LIBRARY] if TOOLCHAIN else [],
    cmdclass={"build_ext": BuildLibrary},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
