// A thread block for a step that may have wide items fills one of Hopper's SMs. Only the device
// knows whether the step has any, so the block runs both kinds, which saves a launch.
#pragma once

#include "attention/partition.cuh"
#include "attention/wide/mainloop.cuh"
#include "ptx/async_copy.cuh"

namespace kvslice {

// This is a warpgroup's place in the plan.
template <int kNarrowGroups>
struct GroupPlace {
  int number, kv_head, partition;
  bool is_partition;
  const WorkItem* wide;  // This is the pair's first item. It is null if there is no pair.

  // The volatile read makes the compiler compute a place again, rather than keep it in registers.
  __device__ explicit GroupPlace(const AttentionArgs& args) {
    const Plan& plan = args.plan;
    uint32_t block, thread;
    asm volatile("mov.u32 %0, %%ctaid.x; mov.u32 %1, %%tid.x;" : "=r"(block), "=r"(thread));
    number = uniform(thread / kWarpgroup);
    const int width = kNarrowGroups == 2 ? 2 : plan.sm_partitions;
    // The last partitions may be too few for a pair. Their KV heads then share thread blocks.
    const int spare_block = block - plan.pairs * args.shape.kv_heads;
    const bool is_pair = spare_block < 0;
    const auto [row, column] =
        divide(is_pair ? block : spare_block * width + number, args.kv_heads);
    kv_head = column, partition = is_pair ? row * width + number : plan.pairs * width + row;
    is_partition = number < width && partition < plan.partitions;
    wide = is_pair ? plan.items + plan.partitions + row : nullptr;
  }
};

// A warpgroup starts with this many registers for each thread. Two can have `kMaxRegisters` if the
// third keeps only `kIdleRegisters`.
constexpr int kEvenRegisters = 168, kIdleRegisters = 24, kMaxRegisters = 240;

// Runs the pair's wide items. Afterwards the narrow items may reuse the shared memory.
template <class R, int kProducerRegisters, auto kAttend, int kNarrowGroups, class Produce>
__device__ __forceinline__ void run_wide_items(const AttentionArgs& args,
                                               const GroupPlace<kNarrowGroups>& place,
                                               Produce produce) {
  R::start();
  if (place.number == 2) {
    release_registers<kProducerRegisters>();
    produce(place.kv_head, PairItems(place.number, *place.wide));
    commit_copies();
    await_copies<0>();
    sync_at(kBlockBarrier, kPairThreads);
    if constexpr (kNarrowGroups == 3) acquire_registers<kEvenRegisters>();
  } else {
    acquire_registers<kMaxRegisters - (kProducerRegisters - kIdleRegisters) / 2>();
    Consumer consumer{args, place.number, place.kv_head, PairItems(place.number, *place.wide)};
    consumer.run<kAttend>();
    sync_at(kBlockBarrier, kPairThreads);
    if constexpr (kNarrowGroups == 3) release_registers<kEvenRegisters>();
  }
}

// Returns false in a warpgroup that has given up its registers.
template <int kNarrowGroups, class RunNarrow>
__device__ __forceinline__ bool run_partition(const AttentionArgs& args,
                                              const GroupPlace<kNarrowGroups>& place, bool may_idle,
                                              RunNarrow run_narrow) {
  if constexpr (kNarrowGroups == 2) {
    if (place.number == 2) return release_registers<kIdleRegisters>(), false;
    acquire_registers<kMaxRegisters>();
  }
  if (!place.is_partition) return true;
  const WorkItem& first = args.plan.items[place.partition];
  if (start_partition(args, place.partition, place.kv_head, first.tokens, may_idle))
    run_narrow(place.number, place.kv_head, first);
  return true;
}

// The three warpgroups first run the pair's wide items, and then each partition runs its own narrow
// items. If `kNarrowGroups` is 3, the plan may give the producer a partition too.
//
// A short step spends much of its time fetching instructions, and that is faster near a kernel's
// start. With `kNarrowFirst`, a block without wide items runs a copy of the narrow code from there.
template <class R, int kNarrowGroups, int kProducerRegisters, auto kAttend,
          bool kNarrowFirst = false, class Produce, class RunNarrow>
__device__ __forceinline__ void run_pair_block(const AttentionArgs& args, Produce produce,
                                               RunNarrow run_narrow) {
  using Place = GroupPlace<kNarrowGroups>;
  Place place(args);
  if (place.is_partition) prefetch_to_l1(args.plan.items + place.partition);
  const bool has_wide = place.wide && place.wide->tokens;
  if (kNarrowFirst && !has_wide) {
    if (!run_partition(args, place, /*may_idle=*/false, run_narrow)) return;
    // There always are pairs. If ptxas knew that, it would move the code above to the end.
    if (args.plan.pairs) return;
    if constexpr (kNarrowGroups == 2) release_registers<kEvenRegisters>();
  }
  if (kNarrowFirst || has_wide) {
    run_wide_items<R, kProducerRegisters, kAttend>(args, kNarrowFirst ? Place(args) : place,
                                                   produce);
    place = Place(args);
  }
  run_partition(args, place, /*may_idle=*/kNarrowFirst || has_wide, run_narrow);
}

}  // namespace kvslice
