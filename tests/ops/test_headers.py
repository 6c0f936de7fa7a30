"""The limits, the formats and the plan's layout are the same in Python and in C++."""

import itertools
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from tests.ops.test_arguments import CUDA_KEY, needs_library
from vllm_kvslice import formats, limits
from vllm_kvslice.ops import plan, recent, slices

ENUMERATORS = {
    "float32": "kFloat32",
    "float16": "kFloat16",
    "bfloat16": "kBfloat16",
    "float8_e4m3fn": "kE4M3",
    "float8_e5m2": "kE5M2",
    "kvslice_int8": "kInt8",
    "kvslice_k8v4": "kK8V4",
    "kvslice_int4": "kInt4",
}
# The headers need no more than this of the CUDA runtime.
CUDA_RUNTIME = "#define __host__\n#define __device__\nusing cudaStream_t = void*;\n"


def expected_values():
    """Yield each C++ expression with the value that Python has for it."""
    yield from {
        "kMaxRequests": limits.MAX_REQUESTS,
        "kMaxTokens": limits.MAX_TOKENS,
        "kMaxSoftcap": limits.MAX_SOFTCAP,
        "kMmaKeys": limits.BLOCK_MULTIPLE,
        "kLongestWholeHead": limits.LONGEST_WIDE_HEAD,
        "Gather::kZeros": slices.ZEROS,
        "kNotHeld": recent.NOT_HELD,
        "kInt4Tokens": formats.INT4.tile_tokens,
        "Int4Tile{128}.bytes() / kInt4Tokens": formats.INT4.token_bytes(128),
        "sizeof(PlanHeader) / 4": plan._HEADER_INTS,
        "sizeof(WorkItem) / 4": plan._ITEM_INTS,
        "sizeof(Member) / 4": plan._MEMBER_INTS,
        "std::size(kFormats)": len(formats.BY_NAME),
    }.items()
    sizes = range(16, 1040, 16)
    for size in sizes:
        most = f"({size} > kLongestWholeHead ? kMaxLongHeadRows : kMaxGroup)"
        taken = f"traits_of(CacheFormat::kBfloat16).takes_head_size({size})"
        yield f"{taken} * {most}", limits.MAX_GROUPS.get(size, 0)
    for name, each in formats.BY_NAME.items():
        enumerator = f"CacheFormat::{ENUMERATORS[name]}"
        traits = f"traits_of({enumerator})"
        yield f"int({enumerator})", each.number
        yield f"int({traits}.codec)", each.codec
        for field in ("key_bits", "value_bits", "tile_tokens", "recent_tokens"):
            yield f"{traits}.{field}", getattr(each, field)
        for size in sizes:
            yield f"{traits}.takes_head_size({size})", size in each.head_sizes
            yield f"{traits}.token_bytes({size})", each.token_bytes(size)
        if each.codec is formats.Codec.COMPACT:
            yield (
                f"CompactTile{{64, {each.value_bits}}}.bytes() / kTileTokens",
                each.token_bytes(64),
            )


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_the_limits_and_the_formats_are_the_headers(tmp_path):
    (tmp_path / "cuda_runtime.h").write_text(CUDA_RUNTIME)
    lines = ["#include <iterator>", '#include "attention/args.h"', "using namespace kvslice;"]
    lines += [f'static_assert(({x}) == {n:d}, "{x} must be {n:d}");' for x, n in expected_values()]
    csrc = Path(__file__).parents[2] / "csrc"
    command = ["g++", "-std=c++17", "-fsyntax-only", "-I", tmp_path, "-I", csrc, "-x", "c++", "-"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@needs_library
def test_the_library_takes_a_plan_buffer_of_exactly_the_size_that_python_gives_it():
    table, starts = torch.zeros(2, 1, dtype=torch.int32), torch.zeros(3, dtype=torch.int32)
    cases = itertools.product([0, 1, 77, 5000], [1, 64], [64, 256], [None, 9], [False, True])
    for tokens, heads, size, window, share in cases:
        ints = plan.buffer_ints(tokens, heads, size, share)
        step = table, tokens, 1, heads, heads, size, 16, formats.INT8.number, window, share
        for extra, error in ((0, "block_table must be on the same CUDA"), (1, "plan must be")):
            buffer = torch.empty(ints + extra, dtype=torch.int32)
            with pytest.raises(ValueError, match=error):
                torch.ops.kvslice.plan_attention.default.redispatch(
                    CUDA_KEY, buffer, None, starts[1:], starts, *step
                )
    with pytest.raises(ValueError, match="block_table must be on the same CUDA"):
        torch.ops.kvslice.attention_workspace_floats.default.redispatch(CUDA_KEY, *step)
