// This file launches the attention kernel for kvslice_int4.
#include "attention/int4/attend.cuh"
#include "common/launch.cuh"

namespace kvslice {

void launch_attend_int4(const AttentionArgs& args, const RecentCache& recent, cudaStream_t stream) {
  const int blocks = args.plan.partitions * args.shape.kv_heads;
  const bool is_hopper = device_attribute(cudaDevAttrComputeCapabilityMajor) == 9;
  with_head_size(args.shape.head_size, [&](auto size) {
    constexpr auto kKernel = attend_int4<size()>;
    is_hopper ? launch<kKernel, sizeof(Int4Memory<size(), true>)>(blocks, kWarpgroup, stream, args,
                                                                  recent)
              : launch<kKernel, sizeof(Int4Memory<size(), false>)>(blocks, kWarpgroup, stream, args,
                                                                   recent);
  });
}

}  // namespace kvslice
