// The sizes of a plan and of its workspace, and the planner's launch.
#include "attention/narrow/memory.cuh"
#include "attention/plan/plan.cuh"
#include "common/launch.cuh"

namespace kvslice {
namespace {

// The bounds on sharing. A token has a member, and a partial result, for each of its shared tiles.
constexpr int64_t kSharedMembersPerToken = 4, kSharedPartialBytes = 128 << 20;

int64_t partial_floats(const StepShape& shape) {
  return int64_t{shape.query_heads} * (shape.head_size + sizeof(Weight) / sizeof(float));
}

// A GPU's generation does not tell whether it runs the code with wgmma: it may be running PTX.
__global__ void __launch_bounds__(kHasWgmma ? kPairThreads : kWarpgroup) probe_block_size() {}

bool has_wgmma() {
  thread_local int known_device = -1;
  thread_local cudaFuncAttributes attributes;
  if (const int device = current_device(); device != known_device) {
    check(cudaFuncGetAttributes(&attributes, probe_block_size));
    known_device = device;
  }
  return attributes.maxThreadsPerBlock == kPairThreads;
}

// As many as the device runs at once.
void count_partitions(Plan& plan, int kv_heads, bool may_be_wide) {
  const int multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount);
  if (may_be_wide && has_wgmma()) {
    plan.partitions = std::max(2 * multiprocessors / kv_heads, 2), plan.pairs = plan.partitions / 2;
    return;
  }
  const int block_bytes =
      sizeof(NarrowMemory) + device_attribute(cudaDevAttrReservedSharedMemoryPerBlock);
  const int per_sm = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) / block_bytes;
  plan.partitions = std::max(multiprocessors * per_sm / kv_heads, 1);
}

}  // namespace

Plan lay_out_plan(const StepShape& shape, int32_t* buffer) {
  Plan plan{};
  const int tokens = shape.tokens, group = shape.query_heads / shape.kv_heads;
  if (shape.share && shape.requests > 1) {
    plan.max_shared_members =
        std::min<int64_t>(kSharedMembersPerToken * tokens,
                          kSharedPartialBytes / sizeof(float) / partial_floats(shape));
  }
  const int shared = plan.max_shared_members;
  const int own_ranges = shared && shape.window < kMaxLength ? 2 : 1;
  const int members = shared + own_ranges * tokens;  // This also bounds the tiles.
  const int item_tokens = std::min(shared ? tokens : shape.max_query_len, kMaxItemRows / group);
  const bool has_many_rows = item_tokens * group > kMostRowsBesideWgmma;
  count_partitions(plan, shape.kv_heads, has_many_rows && shape.head_size <= kLongestWholeHead);

  // A token that shares has a partial result for each of its tiles. Splitting a tile between
  // two runners adds one for each of its tokens, or two if they had none. On a compact cache,
  // every token has one.
  plan.max_partials =
      shared + own_ranges * std::min(tokens, shared) + plan.partitions * item_tokens +
      (shape.is_compact() ? tokens : std::min(tokens, plan.partitions * item_tokens));

  const auto take = [&](auto*& array, int64_t count) {
    array = buffer ? reinterpret_cast<std::decay_t<decltype(array)>>(buffer + plan.ints) : nullptr;
    plan.ints += ceil_div(count * sizeof(*array), kPieceBytes) * kPiece<int32_t>;
  };
  take(plan.header, 1);
  take(plan.items, plan.first_items() + members);
  take(plan.combinations, tokens);
  take(plan.members, members);
  take(plan.tiles, members);
  take(plan.tile_starts, members);
  take(plan.tile_splits, members);
  take(plan.token_partials, tokens);
  return plan;
}

int64_t workspace_floats(const StepShape& shape, const Plan& plan) {
  return plan.max_partials * partial_floats(shape);
}

void launch_plan(const PlanArgs& args, cudaStream_t stream) {
  // A warp for each request to compare, or for each 32 tokens. More would lengthen the barriers.
  const int warps = std::max<int>(args.shape.requests, ceil_div(args.shape.tokens, kWarp));
  const int threads = std::clamp(warps * kWarp, 4 * kWarp, kMaxPlanThreads);
  launch<plan_step, sizeof(Forest), /*kUsesPdl=*/false>(1, threads, stream, args);
}

}  // namespace kvslice
