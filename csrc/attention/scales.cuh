// A compact cache's steps: a key's scales its score, and a value's scales its weight.
#pragma once

#include "attention/layout.cuh"

namespace kvslice {

// Multiplies each key's column by its step, or by its value's. See `kTileScales`.
template <int kHalves, int N>
__device__ inline void apply_kv_scales(Accumulator (&columns)[N], const float* kv_scales) {
  kv_scales += 2 * lane_column();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const auto pair = load<2>(kv_scales + i / 2 * kTileScales + i % 2 * 8);
#pragma unroll
    for (int j = 0; j < 2 * kHalves; ++j) columns[i].at[j] *= pair.at[j % 2];
  }
}

// A weight times its value's step can have any size. bfloat16 has the range, but would be off by up
// to 2^-8 on the key that dominates. So each row counts such weights, and its sum of weighted
// values, in a unit that follows the largest one and keeps it high in float16's range.
struct RowScales {
  static constexpr float kAfterUpdate = 0x1p11f,
                         kLargest = 0x1p15f;     // The largest weight, in units.
  static constexpr float kSmallest = 0x1p-120f;  // So that a unit has an inverse.

  Pack<float, 2> of_row = {};  // Rows g and g + 8.

  // This stands for shrinking the sums.
  __device__ void rescale(const Pack<float, 2>& correction) {
    of_row.at[0] *= correction.at[0], of_row.at[1] *= correction.at[1];
  }

  // If a unit must grow first, this calls `rescale_output` with a factor for each half.
  template <int N, class Rescale>
  __device__ void normalize(Accumulator (&weights)[N], Rescale rescale_output) {
    float maxima[2];
    bool must_rescale = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      maxima[half] = largest_of(weights, half);
      must_rescale |= maxima[half] > kLargest * of_row.at[half] || of_row.at[half] < kSmallest;
    }
    if (__any_sync(kAllLanes, must_rescale)) {
      Pack<float, 2> correction;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float scale = fmaxf(max_across_row(maxima[half]) * (1 / kAfterUpdate),
                                  fmaxf(of_row.at[half], kSmallest));
        correction.at[half] = of_row.at[half] * inverse_of(scale);
        of_row.at[half] = scale;
      }
      rescale_output(correction);
    }
    scale_rows(weights, Pack<float, 2>{{inverse_of(of_row.at[0]), inverse_of(of_row.at[1])}});
  }

 private:
  // No weight is negative, so their bits have their order. Hopper compares three integers at once.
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
