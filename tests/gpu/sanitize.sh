#!/usr/bin/env bash
# Runs the kernels under compute-sanitizer. PYTHON names the interpreter.
set -euo pipefail
cd "$(dirname "$0")/../.."
command -v compute-sanitizer >/dev/null ||
  { echo "compute-sanitizer is not on PATH; it comes with the CUDA toolkit" >&2; exit 1; }
python=${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python)}

# One allocation a tensor, so that memcheck sees each tensor's true bounds.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
for tool in memcheck racecheck; do
  compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name kns=kvslice \
    "$python" -m pytest -q -m gpu \
    "tests/ops/test_write_random.py::test_kernels_equal_the_reference[0]" \
    "tests/ops/test_write_random.py::test_crowded_writes_equal_the_reference[0]" \
    tests/ops/test_write_random.py::test_a_slot_named_twice_harms_no_other \
    tests/ops/test_write.py::test_a_slot_past_the_end_is_reported_and_never_written \
    tests/ops/test_attention.py::test_every_kernel \
    "tests/ops/test_attention.py::test_random_steps_with_long_queries[1-cuda]" \
    tests/ops/test_attention.py::test_a_block_out_of_range_is_reported \
    "tests/ops/test_attention.py::test_requests_stay_apart[query-nan-30-700-dtype0-cuda]" \
    tests/ops/test_plan.py::test_a_forest_deeper_than_the_workspace_stays_right \
    tests/ops/test_plan.py::test_a_value_out_of_range_is_reported \
    tests/ops/test_compact_kernels.py::test_the_write_is_within_one_code_and_the_gather_reads_it_back \
    tests/ops/test_compact_kernels.py::test_the_fused_write \
    tests/ops/test_compact_kernels.py::test_a_slot_past_the_end_is_reported \
    tests/ops/test_int4_kernels.py::test_every_kernel \
    "tests/ops/test_int4_kernels.py::test_long_queries_read_their_own_keys_from_the_step[2-cuda-128-dtype3]" \
    tests/ops/test_int4_encoder.py::test_the_encoder_agrees_with_the_reference \
    tests/ops/test_int4_encoder.py::test_the_gather_reads_the_tiles_back \
    tests/ops/test_int4_kernels.py::test_a_value_out_of_range_is_reported \
    tests/ops/test_rope.py tests/ops/test_slices.py
done
