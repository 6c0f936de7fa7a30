// In the two attention kernels, each thread block runs the work items that the plan gives it.
//
// `attend_paged` runs only narrow items, on any GPU. `attend_paged_in_pairs` serves a step on
// Hopper that may have wide items. Only the device knows whether the step has any, so that kernel
// runs both kinds, which saves a launch.
#pragma once

#include "attention/narrow/attend.cuh"
#include "common/launch.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "attention/wide/consumer.cuh"
#include "attention/wide/producer.cuh"
#endif

namespace kvslice {

// Runs a partition's narrow items. A partition without items runs an empty one to warm the
// instruction cache (see `empty_item`), unless `may_idle` is set.
template <class F>
__device__ inline void run_partition(const AttentionArgs& args, Warpgroup group, int partition,
                                     bool has_items, bool may_idle) {
  if (!has_items) {
    // The combine kernel assumes that this kernel does not end before the previous one.
    if (partition == 0) pdl_wait();
    pdl_launch_dependents();
    if (may_idle) return;
  }
  run_narrow_items<F>(args, group, args.plan.items[partition]);
}

// Both kernels read the plan and the block table before they wait for the previous kernel. That is
// safe because the planner is launched without PDL: it starts after the table has been written, and
// no later kernel starts before it has ended.
template <class Element, int kSize>
__global__ void __launch_bounds__(kWarpgroup, 2)
    attend_paged(const __grid_constant__ AttentionArgs args) {
  const auto [partition, kv_head] = divide(blockIdx.x, args.kv_heads);
  const bool has_items = args.plan.items[partition].tokens;
  run_partition<KernelTraits<Element, kSize>>(args, {0, int(kv_head)}, partition, has_items, false);
}

// With an odd number of partitions, the last belongs to no pair. Each of its thread blocks then
// serves two KV heads.
inline int count_pair_blocks(const Plan& plan, int kv_heads) {
  return plan.pairs * kv_heads + plan.partitions % 2 * ceil_div(kv_heads, 2);
}

// The two consumer warpgroups first run the pair's wide items together, and then each runs its own
// narrow items. The registers are redistributed between the producer and the consumers as they go.
template <class Element, int kSize>
__global__ void __launch_bounds__(kPairThreads, 1)
    attend_paged_in_pairs(const __grid_constant__ AttentionArgs args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  using F = KernelTraits<Element, kSize>;
  constexpr int kIdleRegisters = 24, kMaxRegisters = 240,
                kProducerRegisters = F::kIsQuantized ? 56 : 40;
  const auto [pair, column] = divide(blockIdx.x, args.kv_heads);
  const bool is_pair = pair < args.plan.pairs;
  const int number = uniform(threadIdx.x / kWarpgroup), partition = 2 * pair + is_pair * number % 2;
  const Warpgroup group = {number, int(is_pair ? column : 2 * column + number)};
  const WorkItem& wide = args.plan.items[args.plan.partitions + pair];
  const bool has_wide = is_pair && wide.tokens, has_narrow = args.plan.items[partition].tokens;

  if (has_wide) Ring<F>::start();
  if (number == 2) {
    if (has_wide) {
      release_registers<kProducerRegisters>();
      Producer<F>(args, group, wide).run();
      group.sync();
    }
    return release_registers<kIdleRegisters>();
  }
  if (has_wide) {
    acquire_registers<kMaxRegisters - (kProducerRegisters - kIdleRegisters) / 2>();
    Consumer<F>(args, group, wide).run();
    sync_at(kPairBarrier, 2 * kWarpgroup);  // The narrow items reuse the same shared memory.
  }
  acquire_registers<kMaxRegisters>();
  if (group.kv_head >= args.shape.kv_heads) return;
  run_partition<F>(args, group, partition, has_narrow, has_wide);
#endif
}

}  // namespace kvslice
