// Cuts the tiles into work items, so that all partitions and pairs end at about the same time.
//
// Narrow tiles and wide ones each form a queue. A queue's runners are the partitions or the pairs.
// A chunk of keys starts at the sum of all earlier costs in its queue, and each runner takes the
// chunks that start within its quota. Where it costs little, each tile instead starts with a
// runner of its own, which makes fewer items and fewer partial results.
//
// The first pairs take the wide queue, and the remaining partitions the narrow one. So a step's
// arithmetic and its reading overlap.
#pragma once

#include "attention/plan/common.cuh"

namespace kvslice {

// A runner's number is that of its first item in the plan.
struct Quotas {
  int first;  // The first runner that takes part.
  // The first two have `reduced`, because as a pair they may have run the last wide items.
  int64_t usual, reduced;

  __device__ int64_t start(int runner) const {
    const int earlier = max(runner - first, 0);
    return earlier * usual - min(earlier, 2) * (usual - reduced);
  }

  __device__ int runner_at(int64_t position) const {
    if (position < 2 * reduced) return first + (position >= reduced);
    return first + (position + 2 * (usual - reduced)) / usual;
  }
};

class Queue {
 public:
  Quotas quotas = {0, 1, 1};
  int64_t total = 0;
  int least = 1;  // No quota may be less, or a runner between a tile's ends could get no chunk.

  // Its tiles are already in the plan, each in the place of its first item. `item` is the cost of
  // starting and ending one.
  __device__ Queue(const PlanArgs& args, bool is_wide, int first_tile, int tiles, int item)
      : args_(args), is_wide_(is_wide), first_tile_(first_tile), tiles_(tiles) {
    if (!tiles) return;
    __shared__ int largest_chunks[2];
    int& largest_chunk = largest_chunks[is_wide];
    if (threadIdx.x == 0) largest_chunk = 1;
    __syncthreads();
    // Every pair starts an item, so the first of those is not part of the wide queue's total.
    const int uncounted = is_wide ? item : 0;
    total = prefix_sum(
        tiles,
        [&](int tile) {
          atomicMax(&largest_chunk, chunk(tile));
          return item + cost_before_last(tile) + chunk(tile);
        },
        [&](int tile, int64_t before) { start_of(tile) = before + item - uncounted; });
    total -= uncounted, least = largest_chunk;
  }

  __device__ int tiles() const { return tiles_; }

  // Looks between two quotas for the least with which no runner has two tiles, and for which
  // `fits(quota, runners)` holds. If there is one, it is taken, and this returns those runners.
  template <class Fits>
  __device__ int align(int64_t lowest, int64_t highest, Fits fits) {
    __shared__ int runners[2][kWarp];
    int* const needed = runners[is_wide_];
    for_each(0, kWarp, [&](int i) { needed[i] = 0; });
    lowest = max(lowest, int64_t{least});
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

  // Writes the first items of the runners in [begin, end), and turns each tile into its own.
  __device__ void cut(int begin, int end) const {
    const Plan& plan = args_.plan;
    for_each(begin, end, [&](int runner) { plan.items[runner] = first_item(runner); });
    for_each(0, tiles_, [&](int tile) {
      const int runner = quotas.runner_at(start_of(tile));
      plan.tile_splits[tile_item(tile).split] = quotas.runner_at(last_start(tile)) - runner + 1;
      tile_item(tile) = part(tile, runner);
    });
  }

 private:
  __device__ int index_of(int tile) const { return args_.plan.first_items() + first_tile_ + tile; }
  __device__ WorkItem& tile_item(int tile) const { return args_.plan.items[index_of(tile)]; }
  __device__ int64_t& start_of(int tile) const {
    return args_.plan.tile_starts[first_tile_ + tile];
  }

  __device__ int chunk_keys() const { return kChunkKeys << is_wide_; }
  __device__ int chunk(int tile) const {
    return Costs{args_.shape}.chunk(tile_item(tile).tokens) << is_wide_;
  }
  __device__ int chunks(int tile) const {
    return divide_up(tile_item(tile).end - (tile_item(tile).begin & -kMmaKeys), chunk_keys());
  }

  // The cost of all of a tile's chunks but the last.
  __device__ int64_t cost_before_last(int tile) const {
    return int64_t{chunks(tile) - 1} * chunk(tile);
  }
  __device__ int64_t last_start(int tile) const { return start_of(tile) + cost_before_last(tile); }

  // How many tiles start before `position`.
  __device__ int tiles_before(int64_t position) const {
    int low = 0, high = tiles_;
    while (low < high) {
      const int middle = (low + high) / 2;
      start_of(middle) < position ? low = middle + 1 : high = middle;
    }
    return low;
  }

  __device__ WorkItem first_item(int runner) const {
    int tile = tiles_before(quotas.start(runner));
    const int stop = tiles_before(quotas.start(runner + 1));
    if (tile > 0 && last_start(tile - 1) >= quotas.start(runner)) --tile;
    if (tile == stop) return {};
    WorkItem item = part(tile, runner);
    item.next = index_of(tile + 1), item.stop = index_of(stop);
    return item;
  }

  // A runner's part of a tile.
  __device__ WorkItem part(int tile, int runner) const {
    WorkItem item = tile_item(tile);
    const int64_t start = start_of(tile), cost = chunk(tile), all = chunks(tile);
    const auto chunks_within = [&](int64_t span) -> int {
      return min(divide_up(max(span, int64_t{0}), cost), all);
    };
    const int first = chunks_within(quotas.start(runner) - start);
    const int stop = chunks_within(quotas.start(runner + 1) - start);
    const int first_key = item.begin & -kMmaKeys;
    item.begin = max(item.begin, first_key + first * chunk_keys());
    item.end = min(item.end, first_key + stop * chunk_keys());
    item.split = runner - quotas.runner_at(start);
    if (!is_shared(item) && !is_wide_) return item;

    // Other tiles may have the same keys for other tokens. If each reads a chunk at the time that
    // is its cost within the tile, modulo one period, they mostly find it in L2.
    const int64_t period = min(quotas.usual, all * cost);
    const int64_t time = max(start - quotas.start(runner), int64_t{0});
    const int skipped = chunks_within((time + period - first * cost % period) % period);
    if (first + skipped < stop) item.start_offset = skipped * chunk_keys();
    return item;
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
    narrow_.cut(0, plan_.partitions);
    wide_.cut(plan_.partitions, plan_.first_items());
  }

 private:
  static constexpr int kSmallQuota = 640, kLeastSlack = 64;
  static constexpr int kHandover = 150;  // The cost of going from wide items to narrow ones.

  // Puts the narrow tiles first, and returns how many they are. Until a tile is cut, its `split`
  // is the number by which its members know it.
  __device__ static int sort_tiles(const PlanArgs& args, int tiles) {
    const Plan& plan = args.plan;
    const auto is_narrow = [&](int tile) {
      return !Costs{args.shape}.is_wide(plan.tiles[tile].tokens);
    };
    return prefix_sum(tiles, is_narrow, [&](int tile, int narrow) {
      WorkItem item = plan.tiles[tile];
      item.split = tile;
      plan.items[plan.first_items() + (is_narrow(tile) ? narrow : tiles - 1 - (tile - narrow))] =
          item;
    });
  }

  // What a partition gets done in the time in which a pair does this quota.
  __device__ int64_t narrow_quota(int64_t wide_quota) const {
    return (wide_quota + costs_.wide_item()) / 2;
  }

  // The narrow quotas that fill the time which this wide one leaves.
  __device__ Quotas beside(int64_t quota) const {
    const int64_t pairs = wide_.total / quota, rest = wide_.total - pairs * quota;
    const int first = 2 * min(pairs, int64_t{plan_.pairs});
    const int64_t usual = narrow_quota(quota),
                  reduced = rest ? (quota - rest) / 2 - kHandover : usual;
    return reduced < narrow_.least ? Quotas{first + 2, usual, usual}
                                   : Quotas{first, usual, reduced};
  }

  // The least wide quota with which both queues fit. One warp tries 32 at a time.
  __device__ int64_t least_wide_quota() const {
    __shared__ int64_t found;
    for_each(0, kWarp, [&](int lane) {
      int64_t low = max(wide_.least, 2 * narrow_.least);
      int64_t high = low + wide_.total + 2 * (narrow_.total + kHandover);
#pragma unroll 1
      while (high - low > low / 256) {
        const auto candidate = [&](int i) { return low + (high - low) * i / (kWarp - 1); };
        const int64_t quota = candidate(lane);
        const bool fits = wide_.total <= plan_.pairs * quota &&
                          narrow_.total <= beside(quota).start(plan_.partitions);
        const int best = __reduce_min_sync(kAllLanes, fits ? lane : kWarp - 1);
        const int64_t above = candidate(best);
        low = best ? min(candidate(best - 1) + 1, above) : above, high = above;
      }
      if (lane == 0) found = high;
    });
    return found;
  }

  __device__ void assign_both() {
    const int64_t quota = least_wide_quota();
    wide_.quotas = {plan_.partitions, quota, quota};
    const auto fits = [&](int64_t aligned, int pairs) {
      return pairs <= plan_.pairs &&
             narrow_.total <= (plan_.partitions - 2 * pairs) * narrow_quota(aligned);
    };
    if (wide_.tiles() <= plan_.pairs) {
      const int64_t lowest = quota - costs_.wide_item() - quota / 8;
      const int pairs = wide_.align(lowest, quota + quota / 32 + kLeastSlack, fits);
      if (pairs) return assign_narrow(2 * pairs);
    }
    narrow_.quotas = beside(quota);
  }

  // To the partitions from `first` on.
  __device__ void assign_narrow(int first) {
    if (!narrow_.tiles()) return;
    // A small step leaves a third of the partitions idle, so that the combine can start early.
    const int all = plan_.partitions - first;
    const bool is_small =
        !first && narrow_.tiles() * 8 <= all && narrow_.total <= kSmallQuota * all;
    const int partitions = is_small ? divide_up(2 * all, 3) : all;
    const int64_t quota =
        max(divide_up<int64_t>(narrow_.total, partitions), int64_t{narrow_.least});
    narrow_.quotas = {first, quota, quota};
    if (narrow_.tiles() > partitions) return;
    // Where memory bounds the step, uneven work costs little: the last partitions get the
    // bandwidth that the first leave.
    const int64_t slack = quota / (narrow_.least > costs_.read() ? 32 : 8) + kLeastSlack;
    narrow_.align(quota - slack, quota + slack,
                  [&](int64_t, int needed) { return needed <= partitions; });
  }

  const PlanArgs& args_;
  const Plan& plan_ = args_.plan;
  const Costs costs_{args_.shape};
  const int narrow_tiles_;
  Queue narrow_, wide_;
};

}  // namespace kvslice
