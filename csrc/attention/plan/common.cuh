// All parts of the planner share the step's requests, the cost model and a prefix sum.
//
// The planner is one thread block. It first lists tiles. A tile has a range of keys, and as many
// query tokens as fit in a work item. The planner then splits the tiles' keys into work items
// (split-KV), and assigns those so that all partitions and pairs finish at the same time.
#pragma once

#include "attention/layout.cuh"

namespace kvslice {

constexpr int kMaxPlanThreads = 1024;
// A narrow tile is split at multiples of this many keys, and a wide tile at twice as many.
constexpr int kChunkKeys = 64;
constexpr int kMaxRounds = 24;  // The search for shared prefixes descends at most this many levels.

template <class T>
__device__ inline T divide_up(T a, T b) {
  return (a + b - 1) / b;
}

__device__ inline int query_start(const PlanArgs& args, int request) {
  return entry(args.query_starts, request);
}

// Returns the request that owns a token. The token must lie between the first and the last start.
__device__ inline int request_of(const PlanArgs& args, int token) {
  int low = 0, high = args.shape.requests - 1;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    query_start(args, middle) <= token ? low = middle : high = middle - 1;
  }
  return low;
}

// This describes a request, leaving out any tokens that see no key. If its length is out of range,
// it has no tokens.
struct Request {
  int row, first_token, tokens, length;

  __device__ Request(const PlanArgs& args, int request) : row(request) {
    length = max(checked(args.lengths, entry(args.lengths, request)), 0);
    const int stop = query_start(args, request + 1);
    tokens = min(stop - query_start(args, request), length);
    first_token = stop - tokens;
  }

  // Returns the first key that any of the request's tokens sees.
  __device__ int first_key(const StepShape& shape) const {
    return max(length - tokens + 1 - shape.window, 0);
  }

  // Columns [first_column, stop_column) of the block table may be shared, because every token sees
  // those blocks whole. With a sliding window, the first column is rounded up to a multiple of an
  // eighth of the window, so that requests of similar lengths start comparing at the same column.
  __device__ int first_column(const StepShape& shape) const {
    const int granule = max(shape.window / 8 / shape.block_size, 1);
    return divide_up(max(length - shape.window, 0), granule * shape.block_size) * granule;
  }
  __device__ int stop_column(const PlanArgs& args) const {
    return tokens ? min(length - tokens, boundary(args)) / args.shape.block_size : 0;
  }

  // Returns the first key that is read from the recent cache. See vllm_kvslice/ops/recent.py.
  __device__ int boundary(const PlanArgs& args) const {
    if (!args.recent_tokens) return length;
    const int context = length - tokens;
    int key = divide_up(max(context - args.recent_tokens + 1, 0), kInt4Tokens) * kInt4Tokens;
    while (key < context &&
           entry(args.recent_table, row, key / args.recent_block_size) == kNotHeld) {
      key += kInt4Tokens;
    }
    return key;
  }
};

// The unit of cost is the time that a warpgroup takes to read 512 bytes, at its share of the memory
// bandwidth. A wide item occupies two warpgroups. The constants were measured on an H200.
struct Costs {
  const StepShape& shape;

  __device__ int group() const { return shape.query_heads / shape.kv_heads; }
  __device__ int by_cache(int in_16_bits, int fp8, int compact, int int4) const {
    return shape.is_16_bit ? in_16_bits : shape.is_fp8 ? fp8 : shape.is_compact ? compact : int4;
  }
  __device__ int max_tokens() const {
    return (shape.is_int4() && !kHasWgmma ? kMaxInt4Rows : max_item_rows(shape.head_size)) /
           group();
  }
  __device__ int tiles(int tokens) const { return divide_up(tokens, max_tokens()); }
  // Returns the tokens in each tile. Tiles of equal size advance together, so all but the first
  // find their keys in L2. A compact cache is more compute-bound, and there full tiles do the least
  // work.
  __device__ int tile_tokens(int tokens) const {
    const bool is_compact = shape.is_compact || shape.is_int4();
    return is_compact ? min(tokens, max_tokens()) : divide_up(tokens, tiles(tokens));
  }

  __device__ bool is_wide(int tokens) const { return tokens * group() > kMaxNarrowRows; }
  // Only a wide item can read the step's own keys from outside the caches.
  __device__ bool is_wide(const WorkItem& tile) const {
    return is_wide(tile.tokens) || (kHasWgmma && tile.context < kMaxLength);
  }

  // Returns the cost of reading 64 keys and their values.
  __device__ int read() const { return shape.token_bytes / 8; }

  // Returns the cost of 64 keys in a work item with this many tokens. With many rows, the item is
  // compute-bound. The costs of wide items are inflated, because narrow items that run beside them
  // get more than their share of the bandwidth.
  __device__ int chunk(int tokens, bool is_wide) const {
    const int rows = tokens * group();
    const int for_128 = rows > kGroupRows                 ? by_cache(72, 68, 78, 54)
                        : is_wide || rows > 2 * kWarpRows ? by_cache(64, 52, 56, 28)
                        : rows > kWarpRows                ? by_cache(44, 44, 54, 34)
                        : rows > kInt4WarpRows            ? by_cache(0, 0, 0, 22)
                                                          : 0;
    // The softmax is much of a wide item on kvslice_int4, and does not grow with the head size.
    const int size = shape.is_int4() && is_wide ? 48 + shape.head_size * 5 / 8 : shape.head_size;
    return max(read(), for_128 * size / 128);
  }

  // Returns the mean cost of 64 of a tile's keys. Those that kvslice_int4 holds in 16 bits cost a
  // wide item about 1.75 times as much as its codes.
  __device__ int chunk(const WorkItem& tile, bool is_wide) const {
    const int cost = chunk(tile.tokens, is_wide);
    if (!shape.is_int4() || !is_wide) return cost;
    return cost + int(0.75f * cost * (tile.end - boundary_of(tile)) / (tile.end - tile.begin));
  }

  // Returns the cost of 64 keys for any number of tokens, over all of their tiles.
  __device__ int chunks(int tokens) const {
    return tiles(tokens) * chunk(tile_tokens(tokens), is_wide(tile_tokens(tokens)));
  }

  // These return the fixed cost of an item's prologue and epilogue. Beside wide items, narrow ones
  // wait less for memory, so their fixed cost weighs more.
  __device__ int wide_item() const { return by_cache(600, 350, 600, 550); }
  __device__ int narrow_item(bool is_beside_wide) const {
    // On kvslice_int4 this includes the recent tokens, which take 4 bytes an element.
    const int int4 = 72 + shape.head_size * 3 / 4;
    // A compact cache rotates each row's query and result.
    const int compact = shape.query_rows() > kWarpRows / 2 ? 200 : 100;
    return is_beside_wide ? by_cache(64, 70, compact, int4) : by_cache(32, 32, compact, int4);
  }

  // Returns the cost of writing a token's partial result and reading it back.
  __device__ int partial() const { return group() * shape.head_size / 64; }
};

// Calls `put(i, the sum of get(j) for all j < i)` for each i below `count`, and returns the total.
// All threads call it, and it ends with a barrier.
template <class Get, class Put>
__device__ inline int64_t prefix_sum(int count, Get get, Put put) {
  __shared__ int64_t warp_sums[kMaxPlanThreads / kWarp];
  const int thread = unhoisted_thread(), lane = thread % kWarp, warp = thread / kWarp;
  int64_t total = 0;
#pragma unroll 1
  for (int done = 0; done < count; done += blockDim.x) {
    const int i = done + thread;
    const int64_t own = i < count ? get(i) : 0, in_warp = inclusive_warp_sum(own);
    if (lane == kWarp - 1) warp_sums[warp] = in_warp;
    __syncthreads();
    const int64_t warps = inclusive_warp_sum(lane * kWarp < blockDim.x ? warp_sums[lane] : 0);
    const int64_t before = __shfl_sync(kAllLanes, warps, warp) - warp_sums[warp] + in_warp - own;
    if (i < count) put(i, total + before);
    total += __shfl_sync(kAllLanes, warps, kWarp - 1);
    __syncthreads();
  }
  return total;
}

// Calls `work(i)` for each i in [begin, end), spread over the threads, and ends with a barrier.
template <class Work>
__device__ inline void for_each(int begin, int end, Work work) {
#pragma unroll 1
  for (int i = begin + threadIdx.x; i < end; i += blockDim.x) work(i);
  __syncthreads();
}

// Calls `work(r, request, i)` for token i of each request, and ends with a barrier.
template <class Work>
__device__ inline void for_each_token(const PlanArgs& args, Work work) {
  for_each(query_start(args, 0), query_start(args, args.shape.requests), [&](int token) {
    const int r = request_of(args, token);
    if (const Request request(args, r); token >= request.first_token) {
      work(r, request, token - request.first_token);
    }
  });
}

// These pack two counts into one word, so that one prefix sum serves both.
__device__ inline int64_t pair_of(int low, int high) { return int64_t{high} << 32 | low; }
__device__ inline int low_of(int64_t pair) { return static_cast<int>(pair); }
__device__ inline int high_of(int64_t pair) { return static_cast<int>(pair >> 32); }

// This counts the tiles listed so far. They come in levels, and no token occurs twice in a level.
struct Tiles {
  int count = 0, members = 0, levels = 0;
  int64_t keys_saved = 0, keys_attended = 0;  // Each thread holds its own part of these totals.

  __device__ static int* level_ends() {
    __shared__ int ends[kMaxRounds + 2];
    return ends;
  }

  __device__ void add_level(int more_tiles, int more_members) {
    if (!more_tiles) return;
    count += more_tiles, members += more_members;
    if (threadIdx.x == 0) level_ends()[levels] = members;
    ++levels;
  }
};

}  // namespace kvslice
