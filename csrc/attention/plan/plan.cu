// The sizes of a plan and of its workspace, and the planner's launch.
#include "attention/plan/plan.cuh"
#include "common/launch.cuh"

namespace kvslice {
namespace {

// The bounds on sharing. A token has a member, and a partial result, for each of its shared tiles.
constexpr int64_t kSharedMembersPerToken = 4, kSharedPartialBytes = 128 << 20;

int64_t partial_floats(const StepShape& shape) {
  return int64_t{shape.query_heads} * (shape.head_size + sizeof(Weight) / sizeof(float));
}

// As many as the device runs at once.
int count_partitions(int kv_heads) {
  const int block_bytes =
      sizeof(SharedMemory) + device_attribute(cudaDevAttrReservedSharedMemoryPerBlock);
  const int per_sm = device_attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor) / block_bytes;
  return std::max(device_attribute(cudaDevAttrMultiProcessorCount) * per_sm / kv_heads, 1);
}

}  // namespace

Plan lay_out_plan(const StepShape& shape, int32_t* buffer) {
  Plan plan{};
  plan.partitions = count_partitions(shape.kv_heads);
  const int tokens = shape.tokens, group = shape.query_heads / shape.kv_heads;
  if (shape.share && shape.requests > 1) {
    plan.max_shared_members =
        std::min<int64_t>(kSharedMembersPerToken * tokens,
                          kSharedPartialBytes / sizeof(float) / partial_floats(shape));
  }
  const int shared = plan.max_shared_members;
  const int own_ranges = shared && shape.window < kMaxLength ? 2 : 1;
  const int members = shared + own_ranges * tokens;  // This also bounds the tiles.

  // A token that shares has a partial result for each of its tiles. Splitting a tile between
  // two partitions adds one for each of its tokens, or two if they had none. On a compact cache,
  // every token has one.
  const int item_tokens = std::min(shared ? tokens : shape.max_query_len, kMaxItemRows / group);
  plan.max_partials =
      shared + own_ranges * std::min(tokens, shared) + plan.partitions * item_tokens +
      (shape.is_compact() ? tokens : std::min(tokens, plan.partitions * shape.max_query_len));

  const auto take = [&](auto*& array, int64_t count) {
    array = buffer ? reinterpret_cast<std::decay_t<decltype(array)>>(buffer + plan.ints) : nullptr;
    plan.ints += ceil_div(count * sizeof(*array), kPieceBytes) * kPiece<int32_t>;
  };
  take(plan.header, 1);
  take(plan.items, plan.partitions + members);
  take(plan.combinations, tokens);
  take(plan.members, members);
  take(plan.tile_starts, members);
  take(plan.tile_splits, members);
  take(plan.token_partials, tokens);
  return plan;
}

int64_t workspace_floats(const StepShape& shape, const Plan& plan) {
  return plan.max_partials * partial_floats(shape);
}

void launch_plan(const PlanArgs& args, cudaStream_t stream) {
  // A warp for each request to compare. More would only lengthen the barriers.
  const int threads = std::clamp(args.shape.requests * kWarp, 4 * kWarp, kMaxPlanThreads);
  launch<plan_step, sizeof(Forest), /*kUsesPdl=*/false>(1, threads, stream, args);
}

}  // namespace kvslice
