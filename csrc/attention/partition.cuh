// Every partition runs this code before its narrow items, in each of the attention kernels.
#pragma once

#include "attention/output.cuh"

namespace kvslice {

// Without the combine kernel, the partitions write the tokens that see no key.
__device__ inline void write_tokens_without_keys(const AttentionArgs& args, int partition,
                                                 int kv_head) {
  const int count = args.plan.header->combinations, head_quads = args.shape.head_size / kQuad;
  if (partition < count) pdl_wait();
#pragma unroll 1
  for (int i = partition; i < count; i += args.plan.partitions) {
    const int token = args.plan.combinations[i].token;
#pragma unroll 1
    for (int quad = thread_index(); quad < args.group.divisor * head_quads; quad += kWarpgroup) {
      const int head = kv_head * args.group.divisor + quad / head_quads;
      const int dimension = quad % head_quads * kQuad;
      normalizer(args, {}, token, head, dimension == 0);
      store_rounded(args, address<uint16_t>(args.out, token, head, dimension), Quad{});
    }
  }
}

// Returns whether the partition goes on to its narrow items. One without items runs an empty one to
// warm the instruction cache (see `empty_item`), unless `may_idle` is set.
__device__ inline bool start_partition(const AttentionArgs& args, int partition, int kv_head,
                                       bool has_items, bool may_idle) {
  if (args.shape.keeps_tiles_whole()) write_tokens_without_keys(args, partition, kv_head);
  if (has_items) return true;
  // The next kernel assumes that this one does not end before the previous one.
  if (partition == 0) pdl_wait();
  pdl_launch_dependents();
  return !may_idle;
}

}  // namespace kvslice
