// The online softmax of 16 rows, on scores that are laid out as the sum of `mma`.
#pragma once

#include <cmath>

#include "attention/layout.cuh"

namespace kvslice {

// The keys of a work item that one of its tokens sees.
struct Visible {
  int begin, end;

  __device__ Visible(const AttentionArgs& args, const WorkItem& item, int token)
      : begin(is_shared(item) ? item.begin
                              : max(item.begin, item.first_limit + token - args.shape.window)),
        end(min(item.end, item.first_limit + token)) {}
};

// A lane has a part of rows g and g + 8.
struct Softmax {
  // The largest weight is 2^8, not 1, which keeps small weights clear of float16's subnormals.
  static constexpr float kHeadroom = 8;
  // A fused multiply-add subtracts the rounded maximum from products that are not rounded. Beyond
  // this size the difference could take a weight out of range, so those are rounded first.
  static constexpr float kLargestFused = 0x1p16f;

  Weight weights[2];  // The sums are over this lane's keys only.
  float scales[2];
  int plain_begin, plain_end;  // These keys need no mask, and may be scaled after the maximum.

  __device__ Softmax(const AttentionArgs& args, const WorkItem& item, float scale)
      : scales{scale, scale},
        plain_begin(Visible(args, item, item.tokens - 1).begin),
        plain_end(args.softcap == 0 && scale > 0 ? Visible(args, item, 0).end : 0) {}

  // Turns the scores of keys [key, key + 8N) into weights. Returns, for each row, the factor by
  // which the output so far must shrink. If `kHalves` is 1, only rows 0 to 7 count.
  template <int kHalves = 2, int N>
  __device__ Pack<float, 2> update(Accumulator (&scores)[N], const AttentionArgs& args,
                                   const WorkItem& item, int first_row, int key) {
    const bool is_plain = key >= plain_begin && key + 8 * N <= plain_end;
    if (!is_plain) scale_and_mask<kHalves>(scores, args, item, first_row, key);

    Pack<float, 2> kept;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      float scale = is_plain ? scales[half] : 1;
      float tops[2] = {-INFINITY, -INFINITY}, sums[2] = {};
#pragma unroll
      for (int i = 0; i < 2 * N; ++i) tops[i % 2] = fmaxf(tops[i % 2], at(scores, half, i));
      float top = fmaxf(tops[0], tops[1]) * scale;
      for (int step : {1, 2}) top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, step));
      if (__builtin_expect(__any_sync(kAllLanes, fabsf(top) > kLargestFused), false)) {
        const float factor = fabsf(top) > kLargestFused ? scale : 1;
#pragma unroll
        for (int i = 0; i < 2 * N; ++i)
          at(scores, half, i) = __fmul_rn(at(scores, half, i), factor);
        if (fabsf(top) > kLargestFused) scale = 1;
      }
      top = fmaxf(__fadd_ru(top, -kHeadroom), weights[half].top);
      kept.at[half] = power_of_two(weights[half].top - top);
#pragma unroll
      for (int i = 0; i < 2 * N; ++i) {
        float& score = at(scores, half, i);
        score = power_of_two(fmaf(score, scale, -top));
        sums[i % 2] += score;
      }
      weights[half] = {top, fmaf(weights[half].sum, kept.at[half], sums[0] + sums[1])};
    }
    return {{kept.at[0], kept.at[kHalves - 1]}};
  }

  // A row's weight over the keys of all four lanes that share it.
  __device__ Weight row_weight(int half) const {
    Weight weight = weights[half];
    for (int step : {1, 2}) weight.sum += __shfl_xor_sync(kAllLanes, weight.sum, step);
    return weight;
  }

 private:
  template <int N>
  __device__ static float& at(Accumulator (&scores)[N], int half, int i) {
    return scores[i / 2].at[2 * half + i % 2];
  }

  template <int kHalves, int N>
  __device__ void scale_and_mask(Accumulator (&scores)[N], const AttentionArgs& args,
                                 const WorkItem& item, int first_row, int key) const {
#pragma unroll
    for (int i = 0; i < 2 * N * kHalves; ++i)
      at(scores, i % kHalves, i / kHalves) *= scales[i % kHalves];
    if (args.softcap > 0) {
#pragma unroll
      for (int i = 0; i < 2 * N * kHalves; ++i) {
        float& score = at(scores, i % kHalves, i / kHalves);  // tanh(x) is 1 - 2 / (e^2x + 1).
        score = args.softcap - __fdividef(2 * args.softcap, power_of_two(score) + 1);
      }
    }
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const int token = divide(first_row + 8 * half + lane_row(), args.group).quotient;
      const Visible visible(args, item, token);
      const int own_key = key + 2 * lane_column();
      const int begin = visible.begin - own_key, end = visible.end - own_key;
#pragma unroll
      for (int i = 0; i < 2 * N; ++i) {
        const int offset = i / 2 * 8 + i % 2;
        if (offset < begin || offset >= end) at(scores, half, i) = -INFINITY;
      }
    }
  }
};

template <int N>
__device__ inline void rescale(Accumulator (&out)[N], const Pack<float, 2>& kept) {
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) out[i / 4].at[i % 4] *= kept.at[i % 4 / 2];
}

// Multiplies each key's column by its step, or by its value's. See `steps_of_stage`.
template <int kHalves = 2, int N>
__device__ inline void apply_steps(Accumulator (&columns)[N], const float* steps) {
  steps += 2 * lane_column();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const auto pair = load<2>(steps + i / 2 * kTileSteps + i % 2 * 8);
#pragma unroll
    for (int j = 0; j < 2 * kHalves; ++j) columns[i].at[j] *= pair.at[j % 2];
  }
}

// The weights of 16 keys, rounded, as the left operand of `mma`.
template <class Half>
__device__ inline Fragment rounded(const Accumulator* weights) {
  Fragment fragment;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float* pair = weights[i / 2].at + i % 2 * 2;
    fragment.at[i] = pack_pair<Half>(pair[0], pair[1]);
  }
  return fragment;
}

// What that rounding lost, in the same form.
template <class Half>
__device__ inline Fragment rounding_error(const Accumulator* weights, const Fragment& rounded) {
  Fragment fragment;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float* pair = weights[i / 2].at + i % 2 * 2;
    const auto kept = unpack_pair<Half>(rounded.at[i]);
    fragment.at[i] = pack_pair<Half>(pair[0] - kept.at[0], pair[1] - kept.at[1]);
  }
  return fragment;
}

}  // namespace kvslice
