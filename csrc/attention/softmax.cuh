// The online softmax of 16 rows, on scores that are laid out as the sum of `mma`.
#pragma once

#include <cmath>

#include "attention/steps.cuh"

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
  Units units;
  int plain_begin, plain_end;  // These keys need no mask, and may be scaled after the maximum.

  __device__ Softmax(const AttentionArgs& args, const WorkItem& item, float scale)
      : scales{scale, scale},
        plain_begin(Visible(args, item, item.tokens - 1).begin),
        plain_end(args.softcap == 0 && scale > 0 ? Visible(args, item, 0).end : 0) {}

  // Turns the scores of keys [key, key + 8N) into weights. If the sum so far must shrink to match,
  // it calls `shrink` with a factor for each half. If `kHalves` is 1, only rows 0 to 7 count.
  //
  // On a compact cache the weights include their values' steps. With both halves, they are counted
  // in `units`.
  template <class F, int kHalves = 2, int N, class Shrink>
  __device__ void update(Accumulator (&scores)[N], const float* steps, const AttentionArgs& args,
                         const WorkItem& item, int first_row, int key, Shrink shrink) {
    constexpr bool kHasUnits = F::kIsCompact && kHalves == 2;
    if constexpr (F::kIsCompact) apply_steps<kHalves>(scores, steps);
    exponentiate<F, kHalves>(scores, args, item, first_row, key, [&](const auto& kept) {
      if constexpr (kHasUnits) {
        units.shrink(kept);
      } else {
        shrink(kept);
      }
    });
    if constexpr (F::kIsCompact) apply_steps<kHalves>(scores, steps + kMmaKeys);
    if constexpr (kHasUnits) units.count(scores, shrink);
  }

  // A row's weight over the keys of all four lanes that share it.
  __device__ Weight row_weight(int half) const {
    Weight weight = weights[half];
    for (int step : {1, 2}) weight.sum += __shfl_xor_sync(kAllLanes, weight.sum, step);
    return weight;
  }

 private:
  template <class F, int kHalves, int N, class Shrink>
  __device__ void exponentiate(Accumulator (&scores)[N], const AttentionArgs& args,
                               const WorkItem& item, int first_row, int key, Shrink shrink) {
    const bool is_plain = key >= plain_begin && key + 8 * N <= plain_end;
    if (!is_plain) scale_and_mask<kHalves>(scores, args, item, first_row, key);

    // The largest weight is a power of two, which rounding leaves exact. A value's step spoils that
    // anyway, so on a compact cache weights may grow further, which spares most rescaling.
    constexpr float kLargest = kHeadroom + (F::kIsCompact ? 4 : 0);
    float factors[kHalves], peaks[kHalves];
    bool is_stale = false;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      float tops[2] = {at(scores, half, 0), at(scores, half, 1)};
#pragma unroll
      for (int i = 2; i < 2 * N; ++i) tops[i % 2] = fmaxf(tops[i % 2], at(scores, half, i));
      factors[half] = is_plain ? scales[half] : 1;
      peaks[half] = fmaxf(tops[0], tops[1]) * factors[half];
      is_stale |=
          peaks[half] - weights[half].top > kLargest || fabsf(weights[half].top) > kLargestFused;
    }
    if (__any_sync(kAllLanes, is_stale)) shrink(raise_tops(scores, factors, peaks));

#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      float sums[2] = {weights[half].sum, 0};
#pragma unroll
      for (int i = 0; i < 2 * N; ++i) {
        float& score = at(scores, half, i);
        score = power_of_two(fmaf(score, factors[half], -weights[half].top));
        sums[i % 2] = i == 1 ? score : sums[i % 2] + score;
      }
      weights[half].sum = sums[0] + sums[1];
    }
  }

  template <int N>
  __device__ static float& at(Accumulator (&scores)[N], int half, int i) {
    return scores[i / 2].at[2 * half + i % 2];
  }

  template <int kHalves, int N>
  __device__ Pack<float, kHalves> raise_tops(Accumulator (&scores)[N], float (&factors)[kHalves],
                                             const float (&peaks)[kHalves]) {
    Pack<float, kHalves> kept;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const float top = fmaxf(__fadd_ru(row_peak(peaks[half]), -kHeadroom), weights[half].top);
      kept.at[half] = power_of_two(weights[half].top - top);
      weights[half] = {top, weights[half].sum * kept.at[half]};
      const bool is_huge = fabsf(top) > kLargestFused;
      if (!__any_sync(kAllLanes, is_huge)) continue;
      const float early = is_huge ? factors[half] : 1;
      if (is_huge) factors[half] = 1;
#pragma unroll
      for (int i = 0; i < 2 * N; ++i) at(scores, half, i) = __fmul_rn(at(scores, half, i), early);
    }
    return kept;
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
