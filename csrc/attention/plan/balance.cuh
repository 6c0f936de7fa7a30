// The balancer splits the tiles into work items, so that all partitions and pairs finish together.
//
// Narrow tiles form one queue, which the partitions run. Wide tiles form another, which the pairs
// run. We call a partition or a pair a runner. A queue's tiles are laid end to end by cost, in
// chunks of keys, and each runner takes the chunks that start within its quota of that cost. If it
// costs little, each tile instead starts on a new runner, which makes fewer items and fewer partial
// results.
//
// The first pairs take the wide queue, and the remaining partitions take the narrow one, so that
// compute-bound and memory-bound work overlap.
#pragma once

#include "attention/plan/common.cuh"

namespace kvslice {

// Quotas divide a queue's cost among its runners. A runner's number is the index of its first item
// in the plan.
struct Quotas {
  int first;  // Runners before this one get no work.
  // The first `late` runners get the quota `reduced`, because their thread block first runs the
  // last wide items.
  int64_t usual, reduced = usual;
  int late = 0;

  __device__ int64_t start(int runner) const {
    const int earlier = max(runner - first, 0);
    return earlier * usual - min(earlier, late) * (usual - reduced);
  }

  __device__ int runner_at(int64_t position) const {
    if (position < late * reduced) return first + (position >= reduced) + (position >= 2 * reduced);
    return first + (position + late * (usual - reduced)) / usual;
  }
};

class Queue {
 public:
  Quotas quotas = {0, 1};
  int64_t total = 0;
  int min_quota =
      1;  // A smaller quota could leave a runner in the middle of a tile without a chunk.

  // The queue's tiles are already in the plan, each in the slot of its first item. `item` is the
  // fixed cost of one item's prologue and epilogue.
  __device__ Queue(const PlanArgs& args, bool is_wide, int first_tile, int tiles, int item)
      : args_(args), is_wide_(is_wide), first_tile_(first_tile), tiles_(tiles) {
    if (!tiles) return;
    __shared__ int largest_chunks[2];
    int& largest_chunk = largest_chunks[is_wide];
    if (threadIdx.x == 0) largest_chunk = 1;
    __syncthreads();
    // Every pair pays the fixed cost once, so the wide queue's total leaves out the first.
    const int uncounted = is_wide ? item : 0;
    total = prefix_sum(
        tiles,
        [&](int tile) {
          atomicMax(&largest_chunk, chunk(tile));
          return item + cost_before_last(tile) + chunk(tile);
        },
        [&](int tile, int64_t before) { start_of(tile) = before + item - uncounted; });
    total -= uncounted, min_quota = largest_chunk;
  }

  __device__ int tiles() const { return tiles_; }

  // Searches from `lowest` to `highest` for the smallest quota at which every tile can start on a
  // new runner, and `fits(quota, runners)` holds. If there is one, this adopts it and returns the
  // number of runners. Otherwise it returns 0.
  template <class Fits>
  __device__ int align(int64_t lowest, int64_t highest, Fits fits) {
    __shared__ int runners[2][kWarp];
    int* const needed = runners[is_wide_];
    for_each(0, kWarp, [&](int i) { needed[i] = 0; });
    lowest = max(lowest, int64_t{min_quota});
    const auto candidate = [&](int i) { return lowest + (highest - lowest) * i / (kWarp - 1); };
    const int lane = threadIdx.x % kWarp;
    for_each(0, tiles_ * kWarp, [&](int i) {
      atomicAdd(needed + lane, static_cast<int>(cost_before_last(i / kWarp) / candidate(lane)) + 1);
    });
    const int best =
        __reduce_min_sync(kAllLanes, fits(candidate(lane), needed[lane]) ? lane : kWarp);
    if (best == kWarp) return 0;
    const int64_t quota = quotas.usual = quotas.reduced = candidate(best);
    return prefix_sum(
        tiles_, [&](int tile) { return cost_before_last(tile) / quota + 1; },
        [&](int tile, int64_t before) { start_of(tile) = before * quota; });
  }

  // Writes the first item of each runner in [begin, end), and replaces each tile with its first
  // split.
  __device__ void cut(int begin, int end) const {
    const Plan& plan = args_.plan;
    for_each(begin, end, [&](int runner) { write_first_item(runner); });
    for_each(0, tiles_, [&](int tile) {
      const int runner = quotas.runner_at(start_of(tile));
      plan.tile_splits[tile_item(tile).split] = quotas.runner_at(last_start(tile)) - runner + 1;
      trim(tile_item(tile), tile, runner);
      tile_item(tile).next = 0;
    });
  }

 private:
  __device__ int index_of(int tile) const { return args_.plan.first_items() + first_tile_ + tile; }
  __device__ WorkItem& tile_item(int tile) const { return args_.plan.items[index_of(tile)]; }
  __device__ int64_t& start_of(int tile) const {
    return args_.plan.tile_starts[first_tile_ + tile];
  }

  __device__ int keys(int tile) const {
    return tile_item(tile).end - (tile_item(tile).begin & -kMmaKeys);
  }
  __device__ int chunk_keys(int tile) const {
    return args_.shape.keeps_tiles_whole() ? keys(tile) : kChunkKeys << is_wide_;
  }
  __device__ int chunk(int tile) const {
    return tile_item(tile).next * divide_up(chunk_keys(tile), kChunkKeys);
  }
  __device__ int chunks(int tile) const { return divide_up(keys(tile), chunk_keys(tile)); }

  // Returns the cost of all of a tile's chunks except the last.
  __device__ int64_t cost_before_last(int tile) const {
    return int64_t{chunks(tile) - 1} * chunk(tile);
  }
  __device__ int64_t last_start(int tile) const { return start_of(tile) + cost_before_last(tile); }

  // Returns how many tiles start before `position`.
  __device__ int tiles_before(int64_t position) const {
    int low = 0, high = tiles_;
    while (low < high) {
      const int middle = (low + high) / 2;
      start_of(middle) < position ? low = middle + 1 : high = middle;
    }
    return low;
  }

  __device__ void write_first_item(int runner) const {
    WorkItem& item = args_.plan.items[runner];
    int tile = tiles_before(quotas.start(runner));
    const int stop = tiles_before(quotas.start(runner + 1));
    if (tile > 0 && last_start(tile - 1) >= quotas.start(runner)) --tile;
    if (tile == stop) {
      item = {};
      return;
    }
    item = tile_item(tile);
    item.next = index_of(tile + 1), item.stop = index_of(stop);
    trim(item, tile, runner);
  }

  // Trims `item`, which is a tile or its copy, to one runner's part. It works in place, because the
  // 64-bit divisions leave no registers for a whole item.
  __device__ void trim(WorkItem& item, int tile, int runner) const {
    const int64_t start = start_of(tile), cost = chunk(tile), all = chunks(tile);
    const auto chunks_within = [&](int64_t span) -> int {
      return min(divide_up(max(span, int64_t{0}), cost), all);
    };
    const int begin = tile_item(tile).begin, end = tile_item(tile).end, step = chunk_keys(tile);
    // A wide item on kvslice_int4 reads so few bytes that it needs no help from L2.
    const bool uses_l2 = is_wide_ ? !args_.shape.is_int4() : is_shared(tile_item(tile));
    const int64_t from = quotas.start(runner) - start, to = quotas.start(runner + 1) - start;
    const int first = chunks_within(from), stop = chunks_within(to);
    item.begin = max(begin, (begin & -kMmaKeys) + first * step);
    item.end = min(end, (begin & -kMmaKeys) + stop * step);
    item.split = runner - quotas.runner_at(start);
    if (!uses_l2) return;

    // Other tiles may read the same keys for other tokens. The start offset makes every tile read a
    // given chunk at the same time, modulo one period, so that most of those reads hit L2.
    const int64_t period = min(quotas.usual, all * cost);
    const int64_t time = max(-from, int64_t{0});
    const int skipped = chunks_within((time + period - first * cost % period) % period);
    if (first + skipped < stop) item.start_offset = skipped * step;
  }

  const PlanArgs& args_;
  const bool is_wide_;
  const int first_tile_, tiles_;
};

class Balancer {
 public:
  __device__ Balancer(const PlanArgs& args, int tiles)
      : args_(args),
        narrow_tiles_(sort_tiles(args, tiles)),
        narrow_(args, false, 0, narrow_tiles_, costs_.narrow_item(narrow_tiles_ < tiles)),
        wide_(args, true, narrow_tiles_, tiles - narrow_tiles_, costs_.wide_item()) {}

  __device__ void run() {
    wide_.tiles() ? assign_both() : assign_narrow(0);
    // The wide queue has the simpler quotas, so cutting it first leaves more registers for both.
    wide_.cut(plan_.partitions, plan_.first_items());
    narrow_.cut(0, plan_.partitions);
  }

 private:
  static constexpr int kSmallQuota = 640, kMinSlack = 64;
  static constexpr int kHandover = 150;  // This is the cost of switching from wide to narrow items.

  // Puts the narrow tiles first, and returns their number. Until a tile is split, its `split` field
  // holds the tile's original index, which its members refer to, and `next` holds the cost of 64 of
  // its keys.
  __device__ static int sort_tiles(const PlanArgs& args, int tiles) {
    const Plan& plan = args.plan;
    const auto is_narrow = [&](int tile) { return !Costs{args.shape}.is_wide(plan.tiles[tile]); };
    return prefix_sum(tiles, is_narrow, [&](int tile, int narrow) {
      WorkItem item = plan.tiles[tile];
      item.split = tile, item.next = Costs{args.shape}.chunk(item, !is_narrow(tile));
      plan.items[plan.first_items() + (is_narrow(tile) ? narrow : tiles - 1 - (tile - narrow))] =
          item;
    });
  }

  // Returns the cost that a partition completes while a pair completes `wide_quota`.
  __device__ int64_t narrow_quota(int64_t wide_quota) const {
    return (wide_quota + costs_.wide_item()) / width_;
  }

  // Returns the quotas of the partitions that remain when the pairs run with this quota.
  __device__ Quotas narrow_quotas_beside(int64_t quota) const {
    const int64_t pairs = wide_.total / quota, rest = wide_.total - pairs * quota;
    const int first = width_ * min(pairs, int64_t{plan_.pairs});
    const int64_t usual = narrow_quota(quota),
                  reduced = rest ? (quota - rest) / width_ - kHandover : usual;
    return reduced < narrow_.min_quota ? Quotas{first + width_, usual}
                                       : Quotas{first, usual, reduced, width_};
  }

  // Returns the smallest wide quota at which both queues fit. One warp tests 32 candidates at a
  // time.
  __device__ int64_t min_wide_quota() const {
    __shared__ int64_t found;
    for_each(0, kWarp, [&](int lane) {
      int64_t low = max(wide_.min_quota, width_ * narrow_.min_quota);
      int64_t high = low + wide_.total + width_ * (narrow_.total + kHandover);
#pragma unroll 1
      while (high - low > low / 256) {
        const auto candidate = [&](int i) { return low + (high - low) * i / (kWarp - 1); };
        const int64_t quota = candidate(lane);
        const bool fits = wide_.total <= plan_.pairs * quota &&
                          narrow_.total <= narrow_quotas_beside(quota).start(plan_.partitions);
        const int best = __reduce_min_sync(kAllLanes, fits ? lane : kWarp - 1);
        const int64_t above = candidate(best);
        low = best ? min(candidate(best - 1) + 1, above) : above, high = above;
      }
      if (lane == 0) found = high;
    });
    return found;
  }

  __device__ void assign_both() {
    const int64_t quota = min_wide_quota();
    wide_.quotas = {plan_.partitions, quota};
    const auto fits = [&](int64_t aligned, int pairs) {
      return pairs <= plan_.pairs &&
             narrow_.total <= (plan_.partitions - width_ * pairs) * narrow_quota(aligned);
    };
    if (wide_.tiles() <= plan_.pairs) {
      const int64_t lowest = quota - costs_.wide_item() - quota / 8;
      const int pairs = wide_.align(lowest, quota + quota / 32 + kMinSlack, fits);
      if (pairs) return assign_narrow(width_ * pairs);
    }
    narrow_.quotas = narrow_quotas_beside(quota);
  }

  // Assigns the narrow queue to the partitions from `first` on.
  __device__ void assign_narrow(int first) {
    if (!narrow_.tiles()) return;
    // A small step leaves a third of the partitions idle, so that the combine can start early.
    const int all = plan_.partitions - first;
    const bool is_small =
        !first && narrow_.tiles() * 8 <= all && narrow_.total <= kSmallQuota * all;
    const int partitions = is_small ? divide_up(2 * all, 3) : all;
    const int64_t quota =
        max(divide_up<int64_t>(narrow_.total, partitions), int64_t{narrow_.min_quota});
    narrow_.quotas = {first, quota};
    if (narrow_.tiles() > partitions) return;
    // In a memory-bound step, uneven work costs little, because the last partitions get the
    // bandwidth that the finished ones no longer use.
    const int64_t slack = quota / (narrow_.min_quota > costs_.read() ? 32 : 8) + kMinSlack;
    narrow_.align(quota - slack, quota + slack,
                  [&](int64_t, int needed) { return needed <= partitions; });
  }

  const PlanArgs& args_;
  const Plan& plan_ = args_.plan;
  const Costs costs_{args_.shape};
  const int width_ = plan_.sm_partitions;  // A pair's thread block has this many partitions.
  const int narrow_tiles_;
  Queue narrow_, wide_;
};

}  // namespace kvslice
