// This kernel runs narrow items on kvslice_int4, as `attend_paged` does on the other formats.
#include "attention/int4/attend.cuh"
#include "attention/partition.cuh"
#include "common/launch.cuh"

namespace kvslice {

template <int kSize, int kBlocksPerSm>
__global__ void __launch_bounds__(kWarpgroup, kBlocksPerSm)
    attend_int4(const __grid_constant__ AttentionArgs args,
                const __grid_constant__ RecentCache recent) {
  if (kBlocksPerSm > 2 && !kHasWgmma) __trap();  // This spares other GPUs code that they never run.
  const auto [partition, kv_head] = divide(blockIdx.x, args.kv_heads);
  const WorkItem& first = args.plan.items[partition];
  if (start_partition(args, partition, kv_head, first.tokens, false))
    run_int4_items<kSize>(args, recent, {0, int(kv_head)}, first);
}

void launch_int4_in_pairs(const AttentionArgs& args, const RecentCache& recent,
                          cudaStream_t stream);

void launch_attend_int4(const AttentionArgs& args, const RecentCache& recent, cudaStream_t stream) {
  if (args.plan.pairs) return launch_int4_in_pairs(args, recent, stream);
  const int blocks = args.plan.partitions * args.shape.kv_heads;
  with_head_size(args.shape.head_size, [&](auto size) {
    constexpr int kBytes = sizeof(Int4Memory<size()>);
    if constexpr (size() < kLongestWholeHead) {
      static_assert(kBytes <= 75 * 1024, "Three thread blocks must fit on one of Hopper's SMs.");
      if (args.plan.sm_partitions == 3) {
        return launch<attend_int4<size(), 3>, kBytes>(blocks, kWarpgroup, stream, args, recent);
      }
    }
    launch<attend_int4<size(), 2>, kBytes>(blocks, kWarpgroup, stream, args, recent);
  });
}

}  // namespace kvslice
