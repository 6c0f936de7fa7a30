// Cuts the tiles into work items, so that every partition has about the same cost.
//
// A chunk of 64 keys starts at the sum of all earlier chunks' costs. The quota is the cost for each
// partition, and partition w takes the chunks that start in [w * quota, (w + 1) * quota). Where it
// costs little, each tile instead starts at a multiple of the quota, which leaves each partition
// one item and makes fewer partial results.
#pragma once

#include "attention/plan/common.cuh"

namespace kvslice {

class Balancer {
 public:
  __device__ Balancer(const PlanArgs& args, int tiles) : args_(args), tiles_(tiles) {}

  __device__ void run() {
    choose_quota();
    for_each(0, plan_.partitions,
             [&](int partition) { plan_.items[partition] = first_item(partition); });
    for_each(0, tiles_, [&](int tile) {
      const int partition = plan_.tile_starts[tile] / quota_;
      plan_.tile_splits[tile] = last_chunk_start(tile) / quota_ - partition + 1;
      tile_at(plan_, tile) = cut(tile, partition);
    });
  }

 private:
  static constexpr int kSmallQuota = 640, kLeastSlack = 64;

  __device__ static int chunks(const WorkItem& tile) {
    return divide_up(tile.end - (tile.begin & -kMmaKeys), kChunkKeys);
  }

  // The cost of all of a tile's chunks but the last.
  __device__ int64_t reach(int tile) const {
    const WorkItem& whole = tile_at(plan_, tile);
    return int64_t{chunks(whole) - 1} * costs_.chunk(whole.tokens);
  }

  __device__ int64_t last_chunk_start(int tile) const {
    return plan_.tile_starts[tile] + reach(tile);
  }

  __device__ void choose_quota() {
    __shared__ int largest_chunk, partitions_needed[kWarp];
    if (threadIdx.x == 0) largest_chunk = 1;
    if (threadIdx.x < kWarp) partitions_needed[threadIdx.x] = 0;
    __syncthreads();
    const auto item_cost = [&](int tile) { return costs_.item(tile_at(plan_, tile).tokens); };
    const int64_t total = prefix_sum(
        tiles_,
        [&](int tile) {
          const int chunk = costs_.chunk(tile_at(plan_, tile).tokens);
          atomicMax(&largest_chunk, chunk);
          return item_cost(tile) + reach(tile) + chunk;
        },
        [&](int tile, int64_t before) { plan_.tile_starts[tile] = before + item_cost(tile); });
    // A small step leaves a third of the partitions idle, so that the combine can start early.
    const bool is_small = tiles_ * 8 <= plan_.partitions && total <= kSmallQuota * plan_.partitions;
    const int partitions = is_small ? divide_up(2 * plan_.partitions, 3) : plan_.partitions;
    // No chunk is longer than the quota, so no partition between a tile's ends goes without one.
    const int64_t least = largest_chunk;
    quota_ = max(divide_up<int64_t>(total, partitions), least);
    if (tiles_ > partitions) return;

    // Each lane tries one quota for the plan in which no partition has two tiles. Where memory
    // bounds the step, uneven work costs little: the last partitions get the bandwidth that the
    // first leave.
    const int64_t slack = quota_ / (least > costs_.read() ? 32 : 8) + kLeastSlack;
    const int64_t lowest = max(quota_ - slack, least), highest = quota_ + slack;
    const auto candidate = [&](int i) { return lowest + (highest - lowest) * i / (kWarp - 1); };
    const int lane = threadIdx.x % kWarp;
#pragma unroll 1
    for (int tile = threadIdx.x / kWarp; tile < tiles_; tile += blockDim.x / kWarp) {
      atomicAdd(partitions_needed + lane, static_cast<int>(reach(tile) / candidate(lane)) + 1);
    }
    __syncthreads();
    const int first_that_fits =
        __reduce_min_sync(kAllLanes, partitions_needed[lane] <= partitions ? lane : kWarp);
    if (first_that_fits == kWarp) return;
    quota_ = candidate(first_that_fits);
    prefix_sum(
        tiles_, [&](int tile) { return reach(tile) / quota_ + 1; },
        [&](int tile, int64_t before) { plan_.tile_starts[tile] = before * quota_; });
  }

  // How many tiles start before `position`.
  __device__ int tiles_before(int64_t position) const {
    int low = 0, high = tiles_;
    while (low < high) {
      const int middle = (low + high) / 2;
      if (plan_.tile_starts[middle] < position) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  __device__ WorkItem first_item(int partition) const {
    int tile = tiles_before(partition * quota_);
    const int stop = tiles_before((partition + 1) * quota_);
    if (tile > 0 && last_chunk_start(tile - 1) >= partition * quota_) --tile;
    if (tile == stop) return {};
    WorkItem item = cut(tile, partition);
    item.next = plan_.partitions + tile + 1, item.stop = plan_.partitions + stop;
    return item;
  }

  // A partition's part of a tile.
  __device__ WorkItem cut(int tile, int partition) const {
    WorkItem item = tile_at(plan_, tile);
    const int64_t start = plan_.tile_starts[tile], chunk = costs_.chunk(item.tokens);
    const int all = chunks(item), first_key = item.begin & -kMmaKeys;
    const auto chunks_before = [&](int64_t position) -> int {
      return min(divide_up(max(position - start, int64_t{0}), chunk), int64_t{all});
    };
    const int first = chunks_before(partition * quota_),
              stop = chunks_before((partition + 1) * quota_);
    item.begin = max(item.begin, first_key + first * kChunkKeys);
    item.end = min(item.end, first_key + stop * kChunkKeys);
    item.split = partition - start / quota_;
    // Other tiles may have the same keys for other tokens. If each item begins at a multiple of
    // the quota within its tile, all read a key at about the same time, and so mostly from L2.
    const int64_t phase = first * chunk % quota_;
    const int in_step = chunks_before(start + first * chunk - phase + quota_);
    if (is_shared(item) && phase >= chunk && in_step < stop) {
      item.rotation = (in_step - first) * kChunkKeys;
    }
    return item;
  }

  const PlanArgs& args_;
  const int tiles_;
  const Plan& plan_ = args_.plan;
  const Costs costs_{args_.shape};
  int64_t quota_;
};

}  // namespace kvslice
