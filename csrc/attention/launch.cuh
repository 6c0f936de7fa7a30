// These templates launch the attention kernel for one cache format. Each format instantiates them
// in a file of its own, so that the formats compile in parallel.
#pragma once

#include "attention/attend.cuh"
#include "common/launch.cuh"

namespace kvslice {

template <class Element, int kSize>
void launch_for_size(const AttentionArgs& args, cudaStream_t stream) {
  const int kv_heads = args.shape.kv_heads, blocks = args.plan.partitions * kv_heads;
  if constexpr (kSize <= kLongestWholeHead) {
    if (args.plan.pairs) {
      return launch<attend_paged_in_pairs<Element, kSize>, kPairBytes>(
          args.plan.pair_blocks(kv_heads), kPairThreads, stream, args);
    }
  }
  // On Hopper, a compact cache's scales take extra shared memory after `NarrowMemory`.
  if (kCompactValueBits<Element> && device_attribute(cudaDevAttrComputeCapabilityMajor) == 9) {
    return launch<attend_paged<Element, kSize>, kNarrowBytes>(blocks, kWarpgroup, stream, args);
  }
  launch<attend_paged<Element, kSize>, sizeof(NarrowMemory)>(blocks, kWarpgroup, stream, args);
}

template <class Element>
void launch_attend(const AttentionArgs& args, cudaStream_t stream) {
  if constexpr (!kCompactValueBits<Element>) {
    if (args.shape.head_size == 512) return launch_for_size<Element, 512>(args, stream);
  }
  with_head_size(args.shape.head_size,
                 [&](auto size) { launch_for_size<Element, size()>(args, stream); });
}

}  // namespace kvslice
