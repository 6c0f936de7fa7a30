// What all parts of the planner share: the step's requests, the cost model and a prefix sum.
//
// The planner is one thread block. It first lists tiles. A tile is as many query tokens as fit in
// a work item, with a range of keys. It then splits the tiles' keys into work items (split-KV), and
// deals them out so that all partitions and pairs end at the same time.
#pragma once

#include "attention/layout.cuh"

namespace kvslice {

constexpr int kMaxPlanThreads = 1024;
constexpr int kChunkKeys = 64;  // A tile is cut at multiples of this many keys, or twice as many.
constexpr int kMaxRounds = 24;  // Of the search for sharing, and so the depth of the forest.

template <class T>
__device__ inline T divide_up(T a, T b) {
  return (a + b - 1) / b;
}

__device__ inline int query_start(const PlanArgs& args, int request) {
  return entry(args.query_starts, request);
}

// The request that has this token, which must lie between the first start and the last.
__device__ inline int request_of(const PlanArgs& args, int token) {
  int low = 0, high = args.shape.requests - 1;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    query_start(args, middle) <= token ? low = middle : high = middle - 1;
  }
  return low;
}

// A request without the tokens that see no key. If its length is out of range, it has no tokens.
struct Request {
  int first_token, tokens, length;

  __device__ Request(const PlanArgs& args, int request) {
    length = max(checked(args.lengths, entry(args.lengths, request)), 0);
    const int stop = query_start(args, request + 1);
    tokens = min(stop - query_start(args, request), length);
    first_token = stop - tokens;
  }

  // The first key that any of its tokens sees.
  __device__ int first_key(const StepShape& shape) const {
    return max(length - tokens + 1 - shape.window, 0);
  }

  // Columns [first_column, stop_column) of the block table may be shared: every token sees these
  // blocks whole. Under a window, the first is rounded up to an eighth of the window, so that
  // requests of similar lengths begin to compare at the same column.
  __device__ int first_column(const StepShape& shape) const {
    const int granule = max(shape.window / 8 / shape.block_size, 1);
    return divide_up(max(length - shape.window, 0), granule * shape.block_size) * granule;
  }
  __device__ int stop_column(const StepShape& shape) const {
    return tokens ? (length - tokens) / shape.block_size : 0;
  }
};

// The unit of cost is the time in which a warpgroup reads 512 bytes, at its share of the memory
// bandwidth. A wide item takes the time of two. The ratios were measured on an H200.
struct Costs {
  const StepShape& shape;

  __device__ int group() const { return shape.query_heads / shape.kv_heads; }
  __device__ int by_cache(int in_16_bits, int fp8, int compact) const {
    return shape.is_16_bit() ? in_16_bits : shape.is_fp8() ? fp8 : compact;
  }
  __device__ int max_tokens() const { return max_item_rows(shape.head_size) / group(); }
  __device__ int tiles(int tokens) const { return divide_up(tokens, max_tokens()); }
  // Equal tiles keep pace, so that all but the first find their keys in L2. On a compact cache the
  // arithmetic matters more, and full tiles leave the least of it.
  __device__ int tile_tokens(int tokens) const {
    return shape.is_compact() ? min(tokens, max_tokens()) : divide_up(tokens, tiles(tokens));
  }

  __device__ bool is_wide(int tokens) const { return tokens * group() > kMaxNarrowRows; }

  // Of reading 64 keys.
  __device__ int read() const { return shape.token_bytes / 8; }

  // Of 64 keys in a work item with this many tokens. With many rows, the arithmetic takes longer
  // than the read. The costs of wide items are raised, since narrow ones beside them then get
  // more than their share of the bandwidth.
  __device__ int chunk(int tokens) const {
    const int rows = tokens * group();
    const int for_128 = rows > kGroupRows      ? by_cache(72, 68, 96)
                        : rows > 2 * kWarpRows ? by_cache(64, 52, 68)
                        : rows > kWarpRows     ? by_cache(44, 44, 51)
                                               : 0;
    return max(read(), for_128 * shape.head_size / 128);
  }

  // The same for any number of tokens.
  __device__ int chunks(int tokens) const { return tiles(tokens) * chunk(tile_tokens(tokens)); }

  // Of starting and ending a work item. Beside wide items, narrow ones wait less for memory, so
  // their start counts for more.
  __device__ int wide_item() const { return by_cache(600, 350, 750); }
  __device__ int narrow_item(bool is_beside_wide) const {
    return is_beside_wide ? by_cache(64, 70, 100) : by_cache(32, 32, 100);
  }

  // Of writing a token's partial result and reading it back.
  __device__ int partial() const { return group() * shape.head_size / 64; }
};

// Calls `put(i, the sum of get(j) for all j < i)` for each i below `count`, and returns the total.
// All threads call it, and it ends with a barrier.
template <class Get, class Put>
__device__ inline int64_t prefix_sum(int count, Get get, Put put) {
  __shared__ int64_t warp_sums[kMaxPlanThreads / kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  int64_t total = 0;
#pragma unroll 1
  for (int done = 0; done < count; done += blockDim.x) {
    const int i = done + threadIdx.x;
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

// Two counts in one word, so that one prefix sum serves both.
__device__ inline int64_t pair_of(int low, int high) { return int64_t{high} << 32 | low; }
__device__ inline int low_of(int64_t pair) { return static_cast<int>(pair); }
__device__ inline int high_of(int64_t pair) { return static_cast<int>(pair >> 32); }

// The tiles so far. They come in levels, and within a level no token occurs twice.
struct Tiles {
  int count = 0, members = 0, levels = 0;
  int64_t keys_saved = 0, keys_attended = 0;  // This thread's part of the totals.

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
