// How a decode step's keys are shared out. Every warp works this out for itself from the lengths
// on the device, so one launch, and so one CUDA graph, suits any lengths.
//
// Requests are planned in crews of 32, one to a lane. A seat is a thread block for each KV head,
// and a split is the part of a request that one seat attends to. There are two plans:
//  - Each request gets seats of its own, in proportion to its tiles. This has the least latency.
//  - Where long splits would then end late, the requests are laid end to end, and
//    each seat takes an equal stretch, of however many requests.
#pragma once

#include "common.cuh"

namespace kvslice {

struct Seating {
  uint32_t resident;    // The seats that the GPU runs at once.
  uint32_t max_splits;  // Of a request that has seats of its own.
  uint32_t rows;        // Of scratch for each crew.
};

constexpr int kDecodeWarps = 4;  // Of a thread block. They take a split's tiles in turn.
// Measured: how far over the mean a split may be, the shortest stretch that pays, and the tiles
// that the start of a further request is worth.
constexpr float kLag = 1.1f;
constexpr uint32_t kMinStretch = 24, kStartCost = 4;

struct Span {
  int begin, end;
};

// One request in the plan.
struct Portion {
  int request;
  int first_key, length;  // It sees keys [first_key, length).
  int first_seat, splits;
  int start, stretch;  // In tiles, end to end. The stretch is 0 in the other plan.

  __device__ int first_tile() const { return first_key / kDecodeTile; }
  __device__ int tiles() const { return (length + kDecodeTile - 1) / kDecodeTile - first_tile(); }
  __device__ bool has(int seat) const { return seat >= first_seat && seat < first_seat + splits; }

  __device__ Span tiles_of(int seat) const {
    if (stretch)
      return {max(seat * stretch - start, 0), min((seat + 1) * stretch - start, tiles())};
    const uint32_t all = tiles(), split = seat - first_seat;
    return {static_cast<int>(all * split / splits), static_cast<int>(all * (split + 1) / splits)};
  }

  // The row of scratch for a split's sum. Requests that share a seat must not share a row.
  __device__ int row_of(const Seating& seating, int seat) const {
    return request / kWarp * seating.rows + seat + (stretch ? request % kWarp : 0);
  }

  __device__ Portion of_lane(int lane) const {
    const auto get = [&](int value) { return __shfl_sync(kAllLanes, value, lane); };
    return {get(request), get(first_key), get(length), get(first_seat),
            get(splits),  get(start),     stretch};
  }
};

// An int32 index, or 0 if it is out of range. A guess is read while the previous kernel may still
// be writing it: it must not stay in L1, and is no fault.
__device__ inline int index_or_zero(const Indices& indices, int64_t offset, bool is_guess) {
  const int index = __ldcg(static_cast<const int*>(indices.data) + offset);
  if (index >= 0 && index < indices.limit) return index;
  if (!is_guess) checked(indices, index);
  return 0;
}

// The length of this lane's request.
__device__ inline int own_length(const Decode& decode, int crew, bool is_guess) {
  const int request = crew * kWarp + threadIdx.x % kWarp;
  if (request >= decode.requests) return 0;
  return index_or_zero(decode.lengths, request * decode.lengths.stride, is_guess);
}

__device__ inline uint32_t sum_of_earlier_lanes(uint32_t own) {
  uint32_t sum = own;
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const uint32_t earlier = __shfl_up_sync(kAllLanes, sum, step);
    if (threadIdx.x % kWarp >= step) sum += earlier;
  }
  return sum - own;
}

// The portion of this lane's request. A lane past the last request has no splits, and every other
// at least one. So a crew of n takes at most `resident` + n - 1 seats, and as many rows.
__device__ inline Portion plan(const Decode& decode, const Seating& seating, int crew, int length) {
  Portion own{static_cast<int>(crew * kWarp + threadIdx.x % kWarp), max(length - decode.window, 0),
              length};
  const bool exists = own.request < decode.requests;
  const uint32_t tiles = own.tiles(), total = __reduce_add_sync(kAllLanes, tiles);
  const uint32_t claim = tiles * seating.resident, earned = max(claim / max(total, 1u), 1u);

  const bool lags = __any_sync(kAllLanes, claim > kLag * earned * total);
  const bool queues = __reduce_add_sync(kAllLanes, tiles ? earned : 0) > seating.resident;
  if ((lags || queues) && total >= seating.resident * kMinStretch) {
    const uint32_t cost = exists ? tiles + kStartCost : 0, start = sum_of_earlier_lanes(cost);
    const uint32_t stretch = (__reduce_add_sync(kAllLanes, cost) - 1) / seating.resident + 1;
    own.start = start, own.stretch = stretch, own.first_seat = start / stretch;
    if (exists) own.splits = (start + max(tiles, 1u) - 1) / stretch + 1 - own.first_seat;
    return own;
  }
  const uint32_t useful = max((tiles + kDecodeWarps - 1) / kDecodeWarps, 1u);
  if (exists) own.splits = min(min(earned, useful), seating.max_splits);
  own.first_seat = sum_of_earlier_lanes(own.splits);
  return own;
}

}  // namespace kvslice
