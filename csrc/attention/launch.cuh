// The attention kernel's launch for one type of cache. Each type has a file, to compile in
// parallel.
#pragma once

#include "attention/attend.cuh"
#include "common/launch.cuh"

namespace kvslice {

template <class Element>
void launch_attend(const AttentionArgs& args, cudaStream_t stream) {
  const dim3 grid(args.shape.kv_heads, args.plan.partitions);
  constexpr int kBytes = sizeof(SharedMemory);
  switch (args.shape.head_size) {
    case 64:
      return launch<attend_paged<Element, 64>, kBytes>(grid, kAttentionThreads, stream, args);
    case 128:
      return launch<attend_paged<Element, 128>, kBytes>(grid, kAttentionThreads, stream, args);
    case 256:
      return launch<attend_paged<Element, 256>, kBytes>(grid, kAttentionThreads, stream, args);
  }
  throw std::invalid_argument("kvslice: head_size must be 64, 128 or 256");
}

}  // namespace kvslice
