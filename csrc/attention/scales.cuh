// In a compact cache, a key's scale multiplies its score, and a value's scale its softmax weight.
#pragma once

#include "attention/layout.cuh"

namespace kvslice {

// Multiplies each key's column by that key's scale, or by its value's. `scale_place` describes the
// layout of `kv_scales`.
template <int kHalves, int N>
__device__ inline void apply_kv_scales(Accumulator (&columns)[N], const float* kv_scales) {
  kv_scales += 4 * lane_column();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const auto pair = load<2>(kv_scales + 16 * i);
#pragma unroll
    for (int j = 0; j < 2 * kHalves; ++j) columns[i].at[j] *= pair.at[j % 2];
  }
}

// A softmax weight times its value's scale can have any magnitude. bfloat16 has the range, but
// would be off by up to 2^-8 on the key that dominates. So each row divides these weights by a row
// scale, which tracks the largest of them and keeps it near the top of float16's range. The row's
// accumulator is divided by the same scale, and the epilogue multiplies it back.
struct RowScales {
  // An update of a row's scale brings its largest weight to `kAfterUpdate`. The next update comes
  // when a weight would exceed `kLargest`.
  static constexpr float kAfterUpdate = 0x1p11f, kLargest = 0x1p15f;
  static constexpr float kSmallest = 0x1p-120f;  // This keeps a row scale's inverse finite.

  Pack<float, 2> of_row = {};  // These belong to rows g and g + 8.

  // Folds the softmax rescale into the row's scale, which leaves the accumulator untouched.
  template <int kHalves>
  __device__ void rescale(const Pack<float, kHalves>& correction) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) of_row.at[half] *= correction.at[half];
  }

  // Divides the weights by their row's scale. If a scale must grow first, this calls
  // `rescale_output` with the factor for each row's accumulator.
  template <int kHalves = 2, int N, class Rescale>
  __device__ void normalize(Accumulator (&weights)[N], Rescale rescale_output) {
    float maxima[2];
    bool must_rescale = false;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      maxima[half] = largest_of(weights, half);
      must_rescale |= maxima[half] > kLargest * of_row.at[half] || of_row.at[half] < kSmallest;
    }
    if (__any_sync(kAllLanes, must_rescale)) {
      Pack<float, kHalves> correction;
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const float scale = fmaxf(max_across_row(maxima[half]) * (1 / kAfterUpdate),
                                  fmaxf(of_row.at[half], kSmallest));
        correction.at[half] = of_row.at[half] * inverse_of(scale);
        of_row.at[half] = scale;
      }
      rescale_output(correction);
    }
    scale_rows<kHalves>(weights,
                        Pack<float, 2>{{inverse_of(of_row.at[0]), inverse_of(of_row.at[1])}});
  }

 private:
  // No weight is negative, so their bits compare like integers. Hopper has a three-way integer
  // maximum.
  template <int N>
  __device__ static float largest_of(const Accumulator (&weights)[N], int half) {
    uint32_t largest = 0;
#pragma unroll
    for (const Accumulator& each : weights) {
      largest = __vimax3_u32(largest, bit_cast<uint32_t>(each.at[2 * half]),
                             bit_cast<uint32_t>(each.at[2 * half + 1]));
    }
    return bit_cast<float>(largest);
  }
};

}  // namespace kvslice
