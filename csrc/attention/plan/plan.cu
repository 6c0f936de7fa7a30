// This file sizes a plan and its workspace, and launches the planner.
#include "attention/narrow/memory.cuh"
#include "attention/plan/plan.cuh"
#include "common/launch.cuh"

namespace kvslice {
namespace {

// These limits bound the memory for sharing. A token needs one member and one partial result for
// each shared tile that it joins.
constexpr int64_t kSharedMembersPerToken = 4, kSharedPartialBytes = 128 << 20;

int64_t partial_floats(const StepShape& shape) {
  return int64_t{shape.query_heads} * (shape.head_size + sizeof(SoftmaxState) / sizeof(float));
}

// The compute capability does not tell whether wgmma is available, because the GPU may be running
// PTX. The launch bounds of this empty kernel tell which code it runs.
__global__ void __launch_bounds__(kHasWgmma ? kPairThreads : kWarpgroup) probe_block_size() {}

// Returns how many narrow warpgroups run on one SM.
int warpgroups_per_sm(const StepShape& shape) {
  // The kernel for kvslice_int4 is mostly bound by the latency of its instructions, which a third
  // warpgroup hides. Only Hopper has the shared memory for one, and long heads lack the registers.
  // Decodes with few rows and heads of 128 are memory-bound instead, and a long one was 15% slower
  // with three.
  if (shape.is_int4() && has_wgmma() &&
      (shape.head_size == 64 || (shape.head_size == 128 && shape.query_rows() > kInt4WarpRows))) {
    return 3;
  }
  const int block_bytes =
      sizeof(NarrowMemory) + device_attribute(cudaDevAttrReservedSharedMemoryPerBlock);
  return device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) / block_bytes;
}

}  // namespace

bool has_wgmma() {
  thread_local int known_device = -1;
  thread_local cudaFuncAttributes attributes;
  if (const int device = current_device(); device != known_device) {
    check(cudaFuncGetAttributes(&attributes, probe_block_size));
    known_device = device;
  }
  return attributes.maxThreadsPerBlock == kPairThreads;
}

Plan lay_out_plan(const StepShape& shape, int32_t* buffer) {
  Plan plan{};
  const int64_t tokens = shape.tokens;
  const int64_t shared = std::min<int64_t>(
      kSharedMembersPerToken * tokens, kSharedPartialBytes / sizeof(float) / partial_floats(shape));
  plan.max_shared_members =
      shape.share && shape.requests > 1 && !shape.keeps_tiles_whole() ? shared : 0;
  // With a sliding window, a token has unshared keys both before and after its shared ones. Every
  // tile has a member, so this also bounds the tiles.
  const int64_t members = shape.share ? shared + 2 * tokens : tokens;

  // The arrays come in order of decreasing alignment, so they need no padding.
  const auto take = [&](auto*& array, int64_t count) {
    array = buffer ? reinterpret_cast<std::decay_t<decltype(array)>>(buffer + plan.ints) : nullptr;
    plan.ints += count * sizeof(*array) / sizeof(int32_t);
  };
  take(plan.header, 1);
  take(plan.items, kMaxPartitions + kMaxPartitions / 2 + members);
  take(plan.combinations, tokens);
  take(plan.tiles, members);
  take(plan.members, members);
  take(plan.tile_starts, members);
  take(plan.tile_splits, members);
  take(plan.token_partials, tokens);
  return plan;
}

void fit_to_device(Plan& plan, const StepShape& shape) {
  const int tokens = shape.tokens, group = shape.query_heads / shape.kv_heads;
  const int shared = plan.max_shared_members;
  const int own_ranges = shared && shape.window < kMaxLength ? 2 : 1;
  const int item_rows = shape.is_int4() && !has_wgmma() ? kMaxInt4Rows : kMaxItemRows;
  const int item_tokens = std::min(shared ? tokens : shape.max_query_len, item_rows / group);
  const bool has_pairs = has_wgmma() && shape.head_size <= kLongestWholeHead &&
                         item_tokens * group > kMaxRowsBesideWgmma;
  // There are as many partitions as the device runs at once.
  plan.sm_partitions = warpgroups_per_sm(shape);
  const int warpgroups = device_attribute(cudaDevAttrMultiProcessorCount) * plan.sm_partitions;
  plan.partitions =
      std::clamp(warpgroups / shape.kv_heads, has_pairs ? plan.sm_partitions : 1, kMaxPartitions);
  plan.pairs = has_pairs ? plan.partitions / plan.sm_partitions : 0;

  // A token that shares keys has a partial result for each of its tiles. Splitting a tile between
  // two runners adds one for each of its tokens, or two for a token that had none.
  plan.max_partials = shared + own_ranges * std::min(tokens, shared) +
                      plan.partitions * item_tokens +
                      std::min(tokens, plan.partitions * item_tokens);
}

int64_t workspace_floats(const StepShape& shape, const Plan& plan) {
  return plan.max_partials * partial_floats(shape);
}

void launch_plan(const PlanArgs& args, cudaStream_t stream) {
  // Use one warp for each request to compare, or for every 32 tokens. More would slow the barriers.
  const int warps = std::max<int>(args.shape.requests, ceil_div(args.shape.tokens, kWarp));
  const int threads = std::clamp(warps * kWarp, 4 * kWarp, kMaxPlanThreads);
  launch<plan_step, sizeof(Forest), /*kUsesPdl=*/false>(1, threads, stream, args);
}

}  // namespace kvslice
