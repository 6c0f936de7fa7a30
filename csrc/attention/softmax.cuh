// This is the online softmax of 16 rows, on scores in the accumulator layout of `mma`.
#pragma once

#include <cmath>

#include "attention/scales.cuh"

namespace kvslice {

// This is the range of a work item's keys that one of its tokens sees.
struct Visible {
  int begin, end;

  __device__ Visible(const AttentionArgs& args, const WorkItem& item, int token)
      : begin(is_shared(item) ? item.begin
                              : max(item.begin, item.first_limit + token - args.shape.window)),
        end(min(item.end, item.first_limit + token)) {}
};

// A lane holds a part of rows g and g + 8, which the code calls halves 0 and 1. The weights are the
// unnormalised probabilities P.
struct Softmax {
  // `row_max` is kept this far below the true maximum, so the largest weight is 2^8 and not 1. That
  // keeps small weights clear of float16's subnormals.
  static constexpr float kHeadroom = 8;
  // A fused multiply-add subtracts the rounded row maximum from scaled scores that are not rounded.
  // Above this magnitude, the mismatch could overflow a weight, so the scaled scores are rounded
  // first.
  static constexpr float kLargestFused = 0x1p16f;

  SoftmaxState states[2];  // The row sums cover only this lane's keys.
  float scales[2];
  RowScales row_scales;
  // These keys need no mask or cap, so their scores can be scaled after the maximum is taken.
  int unmasked_begin, unmasked_end;

  __device__ Softmax(const AttentionArgs& args, const WorkItem& item, float scale) {
    start_keys(args, item, scale);
  }

  // Prepares for the keys of `item`, and keeps the states of any earlier ones.
  __device__ void start_keys(const AttentionArgs& args, const WorkItem& item, float scale) {
    scales[0] = scales[1] = scale;
    unmasked_begin = Visible(args, item, item.tokens - 1).begin;
    unmasked_end = args.softcap == 0 && scale > 0 ? Visible(args, item, 0).end : 0;
  }

  // Turns the scores of keys [key, key + 8N) into weights. If the output accumulator must be
  // rescaled, this calls `rescale` with a factor for each half. If `kHalves` is 1, only rows 0 to 7
  // are used.
  //
  // On a compact cache, the weights are multiplied by their values' scales. If `kHalves` is 2, they
  // are also divided by `row_scales`.
  template <class F, int kHalves = 2, int N, class Rescale>
  __device__ void update(Accumulator (&scores)[N], const float* kv_scales,
                         const AttentionArgs& args, const WorkItem& item, int first_row, int key,
                         Rescale rescale) {
    constexpr bool kHasRowScales = F::kIsCompact && kHalves == 2;
    if constexpr (F::kIsCompact) apply_kv_scales<kHalves>(scores, kv_scales);
    exponentiate<F, kHalves>(scores, args, item, first_row, key, [&](const auto& correction) {
      if constexpr (kHasRowScales) {
        row_scales.rescale(correction);
      } else {
        rescale(correction);
      }
    });
    if constexpr (F::kIsCompact) apply_kv_scales<kHalves>(scores, kv_scales + 2);
    if constexpr (kHasRowScales) row_scales.normalize(scores, rescale);
  }

  __device__ bool are_unmasked(int key, int count) const {
    return key >= unmasked_begin && key + count <= unmasked_end;
  }

  // Adds weights to the row sums without updating the row maxima. If any lane of the warp has too
  // large a sum, this changes nothing and returns false, and the caller must run the full softmax.
  __device__ bool try_to_add(const float (&sums)[2], bool is_in_range = true) {
    constexpr float kLargestSum = 0x1p18f;
    if (!__all_sync(kAllLanes, is_in_range && sums[0] + sums[1] <= kLargestSum)) return false;
    states[0].row_sum += sums[0], states[1].row_sum += sums[1];
    return true;
  }

  // Returns a row's softmax state, reduced over the four lanes that share the row.
  __device__ SoftmaxState row_state(int half) const {
    SoftmaxState state = states[half];
    for (int delta : {1, 2}) state.row_sum += __shfl_xor_sync(kAllLanes, state.row_sum, delta);
    return state;
  }

  // This is `update` without the scales of a compact cache.
  template <class F, int kHalves, int N, class Rescale>
  __device__ void exponentiate(Accumulator (&scores)[N], const AttentionArgs& args,
                               const WorkItem& item, int first_row, int key, Rescale rescale) {
    const bool is_unmasked = are_unmasked(key, 8 * N);
    if (!is_unmasked) scale_and_mask<kHalves>(scores, args, item, first_row, key);

    // If the row maximum is current, the largest weight is a power of two and rounds exactly. A
    // value's scale spoils that anyway, so on a compact cache the maximum may lag by 2^4, which
    // skips most rescales.
    constexpr float kLargest = kHeadroom + (F::kIsCompact ? 4 : 0);
    float factors[kHalves], maxima[kHalves];
    bool must_rescale = false;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      float lane_max[2] = {at(scores, half, 0), at(scores, half, 1)};
#pragma unroll
      for (int i = 2; i < 2 * N; ++i) lane_max[i % 2] = fmaxf(lane_max[i % 2], at(scores, half, i));
      factors[half] = is_unmasked ? scales[half] : 1;
      maxima[half] = fmaxf(lane_max[0], lane_max[1]) * factors[half];
      must_rescale |= maxima[half] - states[half].row_max > kLargest ||
                      fabsf(states[half].row_max) > kLargestFused;
    }
    if (__any_sync(kAllLanes, must_rescale)) rescale(update_row_max(scores, factors, maxima));

#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      float sums[2] = {states[half].row_sum, 0};
#pragma unroll
      for (int i = 0; i < 2 * N; ++i) {
        float& score = at(scores, half, i);
        score = power_of_two(fmaf(score, factors[half], -states[half].row_max));
        sums[i % 2] = i == 1 ? score : sums[i % 2] + score;
      }
      states[half].row_sum = sums[0] + sums[1];
    }
  }

 private:
  template <int N>
  __device__ static float& at(Accumulator (&scores)[N], int half, int i) {
    return scores[i / 2].at[2 * half + i % 2];
  }

  template <int kHalves, int N>
  __device__ Pack<float, kHalves> update_row_max(Accumulator (&scores)[N],
                                                 float (&factors)[kHalves],
                                                 const float (&maxima)[kHalves]) {
    Pack<float, kHalves> correction;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const float row_max =
          fmaxf(__fadd_ru(max_across_row(maxima[half]), -kHeadroom), states[half].row_max);
      correction.at[half] = power_of_two(states[half].row_max - row_max);
      states[half] = {row_max, states[half].row_sum * correction.at[half]};
      const bool is_huge = fabsf(row_max) > kLargestFused;
      if (!__any_sync(kAllLanes, is_huge)) continue;
      const float early = is_huge ? factors[half] : 1;
      if (is_huge) factors[half] = 1;
#pragma unroll
      for (int i = 0; i < 2 * N; ++i) at(scores, half, i) = __fmul_rn(at(scores, half, i), early);
    }
    return correction;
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

// Returns the weights of 16 keys, rounded to `Half`, as the left operand of `mma`.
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

// Returns the error of that rounding, in the same layout.
template <class Half>
__device__ inline Fragment rounding_error(const Accumulator* weights, const Fragment& rounded) {
  Fragment fragment;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float* pair = weights[i / 2].at + i % 2 * 2;
    const auto correction = unpack_pair<Half>(rounded.at[i]);
    fragment.at[i] = pack_pair<Half>(pair[0] - correction.at[0], pair[1] - correction.at[1]);
  }
  return fragment;
}

}  // namespace kvslice
