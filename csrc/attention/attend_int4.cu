// This file launches the attention kernel for kvslice_int4.
#include "attention/int4/attend.cuh"
#include "common/launch.cuh"

namespace kvslice {

void launch_attend_int4(const AttentionArgs& args, const RecentCache& recent, cudaStream_t stream) {
  const int blocks = args.plan.partitions * args.shape.kv_heads;
  with_head_size(args.shape.head_size, [&](auto size) {
    launch<attend_int4<size()>, sizeof(Int4Memory<size()>)>(blocks, kWarpgroup, stream, args,
                                                            recent);
  });
}

}  // namespace kvslice
