// Cuts the slices into work items, so that every worker has about the same cost.
//
// A chunk of 64 keys starts at the sum of all earlier chunks' costs. The quota is the cost for each
// worker, and worker w takes the chunks that start in [w * quota, (w + 1) * quota). Where it costs
// little, each slice instead starts at a multiple of the quota, which leaves each worker one item
// and makes fewer partial results.
#pragma once

#include "step.cuh"

namespace kvslice {

class Balancer {
 public:
  __device__ Balancer(const PlanArgs& args, int slices) : args_(args), slices_(slices) {}

  __device__ void run() {
    choose_quota();
    for_each(0, plan_.workers, [&](int worker) { plan_.items[worker] = first_item(worker); });
    for_each(0, slices_, [&](int slice) {
      const int worker = plan_.slice_starts[slice] / quota_;
      plan_.slice_splits[slice] = last_chunk_start(slice) / quota_ - worker + 1;
      slice_at(plan_, slice) = cut(slice, worker);
    });
  }

 private:
  static constexpr int kSmallQuota = 640, kLeastSlack = 64;

  __device__ static int chunks(const WorkItem& slice) {
    return divide_up(slice.end - (slice.begin & -kKeyTile), kChunkKeys);
  }

  // The cost of all of a slice's chunks but the last.
  __device__ int64_t reach(int slice) const {
    const WorkItem& whole = slice_at(plan_, slice);
    return int64_t{chunks(whole) - 1} * costs_.chunk(whole.tokens);
  }

  __device__ int64_t last_chunk_start(int slice) const {
    return plan_.slice_starts[slice] + reach(slice);
  }

  __device__ void choose_quota() {
    __shared__ int largest_chunk, workers_needed[kWarp];
    if (threadIdx.x == 0) largest_chunk = 1;
    if (threadIdx.x < kWarp) workers_needed[threadIdx.x] = 0;
    __syncthreads();
    const auto item_cost = [&](int slice) { return costs_.item(slice_at(plan_, slice).tokens); };
    const int64_t total = prefix_sum(
        slices_,
        [&](int slice) {
          const int chunk = costs_.chunk(slice_at(plan_, slice).tokens);
          atomicMax(&largest_chunk, chunk);
          return item_cost(slice) + reach(slice) + chunk;
        },
        [&](int slice, int64_t before) { plan_.slice_starts[slice] = before + item_cost(slice); });
    // A small step leaves a third of the workers idle, so that the combine can start early.
    const bool is_small = slices_ * 8 <= plan_.workers && total <= kSmallQuota * plan_.workers;
    const int workers = is_small ? divide_up(2 * plan_.workers, 3) : plan_.workers;
    // No chunk is longer than the quota, so no worker between a slice's ends goes without one.
    const int64_t least = largest_chunk;
    quota_ = max(divide_up<int64_t>(total, workers), least);
    if (slices_ > workers) return;

    // Each lane tries one quota for the plan in which no worker has two slices. Where memory bounds
    // the step, uneven work costs little: the last workers get the bandwidth that the first leave.
    const int64_t slack = quota_ / (least > costs_.read() ? 32 : 8) + kLeastSlack;
    const int64_t lowest = max(quota_ - slack, least), highest = quota_ + slack;
    const auto candidate = [&](int i) { return lowest + (highest - lowest) * i / (kWarp - 1); };
    const int lane = threadIdx.x % kWarp;
#pragma unroll 1
    for (int slice = threadIdx.x / kWarp; slice < slices_; slice += blockDim.x / kWarp) {
      atomicAdd(workers_needed + lane, static_cast<int>(reach(slice) / candidate(lane)) + 1);
    }
    __syncthreads();
    const int first_that_fits =
        __reduce_min_sync(kAllLanes, workers_needed[lane] <= workers ? lane : kWarp);
    if (first_that_fits == kWarp) return;
    quota_ = candidate(first_that_fits);
    prefix_sum(
        slices_, [&](int slice) { return reach(slice) / quota_ + 1; },
        [&](int slice, int64_t before) { plan_.slice_starts[slice] = before * quota_; });
  }

  // How many slices start before `position`.
  __device__ int slices_before(int64_t position) const {
    int low = 0, high = slices_;
    while (low < high) {
      const int middle = (low + high) / 2;
      if (plan_.slice_starts[middle] < position) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  __device__ WorkItem first_item(int worker) const {
    int slice = slices_before(worker * quota_);
    const int stop = slices_before((worker + 1) * quota_);
    if (slice > 0 && last_chunk_start(slice - 1) >= worker * quota_) --slice;
    if (slice == stop) return {};
    WorkItem item = cut(slice, worker);
    item.next = plan_.workers + slice + 1, item.stop = plan_.workers + stop;
    return item;
  }

  // A worker's part of a slice.
  __device__ WorkItem cut(int slice, int worker) const {
    WorkItem item = slice_at(plan_, slice);
    const int64_t start = plan_.slice_starts[slice], chunk = costs_.chunk(item.tokens);
    const int all = chunks(item), first_key = item.begin & -kKeyTile;
    const auto chunks_before = [&](int64_t position) -> int {
      return min(divide_up(max(position - start, int64_t{0}), chunk), int64_t{all});
    };
    const int first = chunks_before(worker * quota_), stop = chunks_before((worker + 1) * quota_);
    item.begin = max(item.begin, first_key + first * kChunkKeys);
    item.end = min(item.end, first_key + stop * kChunkKeys);
    item.split = worker - start / quota_;
    // Other slices may have the same keys for other tokens. If each item begins at a multiple of
    // the quota within its slice, all read a key at about the same time, and so mostly from L2.
    const int64_t phase = first * chunk % quota_;
    const int in_step = chunks_before(start + first * chunk - phase + quota_);
    if (is_shared(item) && phase >= chunk && in_step < stop) {
      item.rotation = (in_step - first) * kChunkKeys;
    }
    return item;
  }

  const PlanArgs& args_;
  const int slices_;
  const Plan& plan_ = args_.plan;
  const Costs costs_{args_.shape};
  int64_t quota_;
};

}  // namespace kvslice
