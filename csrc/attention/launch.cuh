// The attention kernel's launch for one type of cache. Each type has a file, to compile in
// parallel.
#pragma once

#include "attention/attend.cuh"
#include "common/launch.cuh"

namespace kvslice {

template <class Element, int kBytes>
void launch_with_shared_bytes(const AttentionArgs& args, cudaStream_t stream) {
  const dim3 grid(args.shape.kv_heads, args.plan.partitions);
  with_head_size(args.shape.head_size, [&](auto size) {
    launch<attend_paged<Element, size()>, kBytes>(grid, kAttentionThreads, stream, args);
  });
}

template <class Element>
void launch_attend(const AttentionArgs& args, cudaStream_t stream) {
  if (kCompactValueBits<Element> && device_attribute(cudaDevAttrComputeCapabilityMajor) == 9) {
    return launch_with_shared_bytes<Element, sizeof(SharedMemory) + kStepBytes>(args, stream);
  }
  launch_with_shared_bytes<Element, sizeof(SharedMemory)>(args, stream);
}

}  // namespace kvslice
