// A compact cache's steps: a key's scales its score, and a value's scales its weight.
#pragma once

#include "attention/layout.cuh"

namespace kvslice {

// Multiplies each key's column by its step, or by its value's. See `kTileSteps`.
template <int kHalves, int N>
__device__ inline void apply_steps(Accumulator (&columns)[N], const float* steps) {
  steps += 2 * lane_column();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const auto pair = load<2>(steps + i / 2 * kTileSteps + i % 2 * 8);
#pragma unroll
    for (int j = 0; j < 2 * kHalves; ++j) columns[i].at[j] *= pair.at[j % 2];
  }
}

// A weight times its value's step can have any size. bfloat16 has the range, but would be off by up
// to 2^-8 on the key that dominates. So each row counts such weights, and its sum of weighted
// values, in a unit that follows the largest one and keeps it high in float16's range.
struct Units {
  static constexpr float kFresh = 0x1p11f, kLargest = 0x1p15f;  // The largest weight, in units.
  static constexpr float kLeast = 0x1p-120f;                    // So that a unit has an inverse.

  Pack<float, 2> of = {};  // Rows g and g + 8.

  // This stands for shrinking the sums.
  __device__ void shrink(const Pack<float, 2>& kept) {
    of.at[0] *= kept.at[0], of.at[1] *= kept.at[1];
  }

  // If a unit must grow first, this calls `shrink_sums` with a factor for each half.
  template <int N, class Shrink>
  __device__ void count(Accumulator (&weights)[N], Shrink shrink_sums) {
    float peaks[2];
    bool is_stale = false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      peaks[half] = peak_of(weights, half);
      is_stale |= peaks[half] > kLargest * of.at[half] || of.at[half] < kLeast;
    }
    if (__any_sync(kAllLanes, is_stale)) {
      Pack<float, 2> kept;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float unit = fmaxf(row_peak(peaks[half]) * (1 / kFresh), fmaxf(of.at[half], kLeast));
        kept.at[half] = of.at[half] * inverse_of(unit);
        of.at[half] = unit;
      }
      shrink_sums(kept);
    }
    scale_rows(weights, Pack<float, 2>{{inverse_of(of.at[0]), inverse_of(of.at[1])}});
  }

 private:
  // No weight is negative, so their bits have their order. Hopper compares three integers at once.
  template <int N>
  __device__ static float peak_of(const Accumulator (&weights)[N], int half) {
    uint32_t peak = 0;
#pragma unroll
    for (const Accumulator& each : weights) {
      peak = __vimax3_u32(peak, bit_cast<uint32_t>(each.at[2 * half]),
                          bit_cast<uint32_t>(each.at[2 * half + 1]));
    }
    return bit_cast<float>(peak);
  }
};

}  // namespace kvslice
