// Attention of one token a request to a flash cache: a kernel for the splits, one that joins them.
#pragma once

#include "decode_plan.cuh"
#include "decode_warp.cuh"

namespace kvslice {

constexpr int kDecodeBlocksPerSm = 2;
constexpr int kJoinedAtOnce = 4;  // The splits that a thread of `join_splits` has in flight.

__device__ inline float value_of(const Scale& scale, int kv_head) {
  return scale.data ? scale.data[kv_head * scale.head] : 1;
}

template <int kSize>
__device__ inline SumRow<kSize> scratch_row(const Decode& decode, float* scratch, int row,
                                            int head) {
  return {scratch + (int64_t{row} * decode.query_heads + head) * SumRow<kSize>::kFloats};
}

// The grid of `attend_splits`.
__device__ inline int own_kv_head() { return blockIdx.x; }
__device__ inline int own_seat() { return blockIdx.y; }
__device__ inline int own_crew() { return blockIdx.z; }

// A warp's way through its tiles of one split.
template <class Element>
struct Walk {
  Portion portion = {};
  int first = 0, count = 0;
  int blocks = 0;  // Lane i holds the block of tile i, for 32 tiles at a time.

  // Through the split of the first lane in `owners`, if there is one.
  __device__ static Walk of(const Portion& own, unsigned owners) {
    if (!owners) return {};
    const Portion portion = own.of_lane(__ffs(owners) - 1);
    const Span span = portion.tiles_of(own_seat());
    const int begin = span.begin + threadIdx.x / kWarp;
    return {portion, portion.first_tile() + begin,
            (span.end - begin + kDecodeWarps - 1) / kDecodeWarps};
  }

  __device__ int key(int i) const { return (first + i * kDecodeWarps) * kDecodeTile; }

  // The request sees rows [first_row(i), last_row(i)] of tile i.
  __device__ int first_row(int i) const { return portion.first_key - key(i); }
  __device__ int last_row(int i) const { return portion.length - 1 - key(i); }

  __device__ void look_up(const Decode& decode, int from, bool is_guess) {
    const int i = from + threadIdx.x % kWarp;
    if (i >= count) return;
    const int64_t page = divide(key(i), decode.block_size).quotient;
    const int64_t entry = portion.request * decode.table_stride + page * decode.blocks.stride;
    blocks = index_or_zero(decode.blocks, entry, is_guess);
  }

  __device__ const Element* tile(const Decode& decode, const Cache& cache, int i) const {
    return static_cast<const Element*>(cache.data) +
           __shfl_sync(kAllLanes, blocks, i % kWarp) * cache.block + own_kv_head() * cache.head +
           divide(key(i), decode.block_size).remainder * cache.slot_lo;
  }
};

template <class Element, int kSize>
__device__ inline WarpAttention<Element, kSize> attend(const Decode& decode, Walk<Element>& walk) {
  using Attention = WarpAttention<Element, kSize>;
  constexpr int kAhead = kSize * sizeof(Element) < 256 ? 2 : 1;  // Tiles in flight.
  const auto fetch = [&](int i, typename Attention::Tile& tile) {
    if (i >= walk.count) return;
    if (i && i % kWarp == 0) walk.look_up(decode, i, false);
    tile = Attention::fetch(walk.tile(decode, decode.key, i), walk.tile(decode, decode.value, i),
                            decode.key.slot_lo, decode.value.slot_lo, walk.first_row(i),
                            walk.last_row(i));
  };
  typename Attention::Tile ring[kAhead];
#pragma unroll
  for (int place = 0; place < kAhead; ++place) fetch(place, ring[place]);

  const int group = decode.group, kv_head = own_kv_head();
  Attention attention(address<const Element>(decode.query, walk.portion.request,
                                             kv_head * group + min(Attention::g(), group - 1), 0));
  const float scale =
      decode.scale * value_of(decode.query_scale, kv_head) * value_of(decode.key_scale, kv_head);
#pragma unroll 1
  for (int done = 0; done < walk.count; done += kAhead) {
#pragma unroll
    for (int place = 0; place < kAhead; ++place) {
      const int i = done + place;
      if (i >= walk.count) break;
      attention.add(ring[place], walk.first_row(i), walk.last_row(i), scale);
      fetch(i + kAhead, ring[place]);
    }
  }
  return attention;
}

// Adds up the warps' results. A request's only split gives its output; any other goes to scratch.
template <class Element, int kSize>
__device__ inline void hand_in(const Decode& decode, const Seating& seating, float* scratch,
                               const Portion& portion,
                               const WarpAttention<Element, kSize>& attention) {
  __shared__ alignas(kPieceBytes) float sums[kDecodeWarps][kDecodeGroup][SumRow<kSize>::kFloats];
  const auto row_of = [&](int warp, int head) { return SumRow<kSize>{sums[warp][head]}; };
  const float value_scale = value_of(decode.value_scale, own_kv_head());
  const int warp = threadIdx.x / kWarp;
  const Weight weight = attention.total();
  if (attention.t() == 0) row_of(warp, attention.g()).put(weight);
  attention.for_each_pair([&](int head, int dim, const Pack<float, 2>& pair) {
    if (head < decode.group) store(row_of(warp, head).at + dim, pair);
  });
  __syncthreads();

#pragma unroll 1
  for (int cell = threadIdx.x * kQuad; cell < decode.group * kSize; cell += blockDim.x * kQuad) {
    const int head = own_kv_head() * decode.group + cell / kSize, dim = cell % kSize;
    Sum sum;
    sum.add<kDecodeWarps>([&](int warp) { return row_of(warp, cell / kSize).get(dim); });
#pragma unroll
    for (float& each : sum.out.at) each *= value_scale;
    if (portion.splits == 1) {
      finish(decode, sum, portion.request, head, dim);
    } else {
      const auto row =
          scratch_row<kSize>(decode, scratch, portion.row_of(seating, own_seat()), head);
      store(row.at + dim, sum.out);
      if (dim == 0) row.put(sum.weight);
    }
  }
}

template <class Element, int kSize>
__global__ void __launch_bounds__(kDecodeWarps* kWarp, kDecodeBlocksPerSm)
    attend_splits(const __grid_constant__ Decode decode, const Seating seating, float* scratch) {
  const int lane = threadIdx.x % kWarp;
  Portion own;
  unsigned owners;  // The lanes whose requests have a split at this seat.
  Walk<Element> walk;
  const auto begin = [&](int length, bool is_guess) {
    own = plan(decode, seating, own_crew(), length);
    owners = __ballot_sync(kAllLanes, own.has(own_seat()));
    walk = walk.of(own, owners);
    walk.look_up(decode, 0, is_guess);
  };

  // While the previous kernel runs, plan by a guess and draw the first tile into L2.
  begin(own_length(decode, own_crew(), true), true);
  if (walk.count) {
    const Cache& cache = lane < kDecodeTile ? decode.key : decode.value;
    const Element* row = walk.tile(decode, cache, 0) + lane % kDecodeTile * cache.slot_lo;
    for (int dim = 0; dim < kSize; dim += kLineBytes / sizeof(Element)) prefetch(row + dim);
  }
  await_previous_kernel();

  // Start afresh if the guess was wrong, or if a block 0 may stand for one out of range.
  walk.look_up(decode, 0, true);
  const int length = own_length(decode, own_crew(), false);
  if (__any_sync(kAllLanes, length != own.length || (lane < walk.count && walk.blocks == 0))) {
    begin(length, false);
  }

  while (owners) {
    hand_in(decode, seating, scratch, walk.portion, attend<Element, kSize>(decode, walk));
    owners &= owners - 1;
    if (!owners) return;
    walk = walk.of(own, owners);
    walk.look_up(decode, 0, false);
    __syncthreads();  // The next split's sums go where this one's were.
  }
}

// The grid's y is the request, and `ways` threads of a warp, a power of two, share its splits. The
// lengths may be read at once: `attend_splits` let this kernel start only after all before it.
template <int kSize>
__global__ void join_splits(const __grid_constant__ Decode decode, const Seating seating,
                            float* scratch, const Divider ways) {
  const int request = blockIdx.y, crew = request / kWarp, step = ways.divisor;
  const Split thread = divide(blockIdx.x * blockDim.x + threadIdx.x, ways);
  const int head = thread.quotient * kQuad / kSize, dim = thread.quotient * kQuad % kSize;
  const Portion portion =
      plan(decode, seating, crew, own_length(decode, crew, false)).of_lane(request % kWarp);
  const auto first =
      scratch_row<kSize>(decode, scratch, portion.row_of(seating, portion.first_seat),
                         min(head, decode.query_heads - 1));
  const int64_t row_floats = decode.query_heads * first.kFloats;
  await_previous_kernel();
  if (portion.splits == 1) return;

  Sum sum;
#pragma unroll 1
  for (int done = thread.remainder; done < portion.splits; done += kJoinedAtOnce * step) {
    sum.add<kJoinedAtOnce>([&](int i) {
      const int split = done + i * step;  // Past the end, the last is loaded and given no weight.
      Sum part = SumRow<kSize>{first.at + min(split, portion.splits - 1) * row_floats}.get(dim);
      if (split >= portion.splits) part.weight.top = -INFINITY;
      return part;
    });
  }
  sum.add_across(step);
  if (thread.remainder == 0 && head < decode.query_heads) finish(decode, sum, request, head, dim);
}

}  // namespace kvslice
