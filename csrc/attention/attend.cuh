// In the two attention kernels, each thread block runs the work items that the plan gives it.
//
// `attend_paged` runs only narrow items, on any GPU. `attend_paged_in_pairs` serves a step on
// Hopper that may have wide items.
#pragma once

#include "attention/narrow/attend.cuh"
#include "attention/partition.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "attention/wide/block.cuh"
#include "attention/wide/consumer.cuh"
#include "attention/wide/producer.cuh"
#endif

namespace kvslice {

// Both kernels read the plan and the block table before they wait for the previous kernel. That is
// safe because the planner is launched without PDL: it starts after the table has been written, and
// no later kernel starts before it has ended.
template <class Element, int kSize>
__global__ void __launch_bounds__(kWarpgroup, 2)
    attend_paged(const __grid_constant__ AttentionArgs args) {
  const auto [partition, kv_head] = divide(blockIdx.x, args.kv_heads);
  const Warpgroup group = {0, int(kv_head)};
  if (start_partition(args, partition, kv_head, args.plan.items[partition].tokens, false))
    run_narrow_items<KernelTraits<Element, kSize>>(args, group, args.plan.items[partition]);
}

template <class Element, int kSize>
__global__ void __launch_bounds__(kPairThreads, 1)
    attend_paged_in_pairs(const __grid_constant__ AttentionArgs args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using F = KernelTraits<Element, kSize>;
  static_assert(2 * kNarrowBytes <= kPairItemsAt);
  run_pair_block<Ring<F>, 2, F::kIsQuantized ? 56 : 40, attend_wide<F>>(
      args, [&](int kv_head, PairItems items) { Producer<F>(args, kv_head, items).run(); },
      [&](int number, int kv_head, const WorkItem& first) {
        run_narrow_items<F>(args, {number, kv_head}, first);
      });
#endif
}

}  // namespace kvslice
