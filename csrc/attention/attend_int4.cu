// This file launches the attention kernel for kvslice_int4.
#include "attention/int4/attend.cuh"
#include "common/launch.cuh"

namespace kvslice {

void launch_attend_int4(const AttentionArgs& args, const RecentCache& recent, cudaStream_t stream) {
  const int blocks = args.plan.partitions * args.shape.kv_heads;
  with_head_size(args.shape.head_size, [&](auto size) {
    constexpr int kBytes = sizeof(Int4Memory<size()>);
    if constexpr (size() < kLongestWholeHead) {
      static_assert(kBytes <= 75 * 1024, "Three thread blocks must fit on one of Hopper's SMs.");
      if (runs_three_blocks(args.shape)) {
        return launch<attend_int4<size(), 3>, kBytes>(blocks, kWarpgroup, stream, args, recent);
      }
    }
    launch<attend_int4<size(), 2>, kBytes>(blocks, kWarpgroup, stream, args, recent);
  });
}

}  // namespace kvslice
