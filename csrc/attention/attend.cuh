// The attention kernel. The grid is [KV heads, partitions], and a partition runs the items of its
// plan.
#pragma once

#include "attention/narrow/attend.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "attention/wide/attend.cuh"
#endif

namespace kvslice {

// Between two layers, the model's weights push this kernel's code out of every cache. In a small
// step, fetching it again takes longer than the attention. So a partition that has nothing to do
// runs an item without tokens, which waits for no keys, and so fetches the code ahead of the
// others. Half of these thread blocks go through the products, and half straight to the epilogue.
__device__ inline WorkItem empty_item() {
  WorkItem item = {};
  item.begin = item.end = (own_kv_head() + own_partition()) % 2;
  return item;
}

struct ItemCounts {
  int mma, wgmma;
};

// Brings some of this partition's items into shared memory: those for `mma` from the front, and
// those for `wgmma` from the back. Item 0 is `first`.
__device__ inline ItemCounts load_items(const AttentionArgs& args, const WorkItem& first,
                                        int done) {
  const int lane = thread_index() % kWarp, index = first.next + done + lane - 1;
  const bool exists = lane < kItemsAtOnce && index < first.stop;
  WorkItem item = first.tokens ? first : empty_item();
  if (exists && done + lane > 0) item = args.plan.items[index];
  const unsigned large = __ballot_sync(kAllLanes, exists && rows_of(args, item) > kMostMmaRows);
  const unsigned small = __ballot_sync(kAllLanes, exists) & ~large, earlier = (1u << lane) - 1;
  if (exists && thread_index() < kWarp) {
    const bool is_large = large >> lane & 1;
    const int place =
        is_large ? kItemsAtOnce - 1 - __popc(large & earlier) : __popc(small & earlier);
    shared_memory().items[place] = item;
  }
  __syncthreads();
  return {__popc(small), __popc(large)};
}

// The plan and the block table are read before the previous kernel has ended. That is safe because
// the planner starts after whatever wrote the table, and lets no kernel start before it has ended.
template <class Element, int kSize>
__global__ void __launch_bounds__(kAttentionThreads, 2)
    attend_paged(const __grid_constant__ AttentionArgs args) {
  using F = Format<Element, kSize>;
  const WorkItem* const first = args.plan.items + own_partition();
  if (first->tokens == 0) {
    // This kernel must not end before the previous one, which the combine relies on.
    if (own_partition() == 0) pdl_wait();
    pdl_launch_dependents();
  }

  const int count = 1 + first->stop - first->next;
#pragma unroll 1
  for (int done = 0; done < count; done += kItemsAtOnce) {
    if (done) __syncthreads();
    const ItemCounts items = load_items(args, *first, done);
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#pragma unroll 1
    for (int i = 1; i <= items.wgmma; ++i) attend_with_wgmma<F>(args, kItemsAtOnce - i);
#endif
    if (items.mma) WarpAttention<F>(args, items.mma).run();
  }
}

}  // namespace kvslice
