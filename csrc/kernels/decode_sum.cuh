// Partial results of decode attention: how they add up, where they wait, and how they end.
#pragma once

#include <cfloat>

#include "codec.cuh"

namespace kvslice {

constexpr int kQuad = 4;

// exp2f without its detour for results below 2^-126, which no sum that holds a 1 can notice.
__device__ inline float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// The greatest score so far, and the sum of 2^(score - top).
struct Weight {
  float top = -FLT_MAX, sum = 0;
};

// Attention to some keys in four dimensions, before its division by the weight.
struct Sum {
  Weight weight;
  Pack<float, kQuad> out = {};

  // Adds `part(i)` for each i below kCount. All loads come first.
  template <int kCount, class Part>
  __device__ void add(Part part) {
    Sum parts[kCount];
    float top = weight.top;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      parts[i] = part(i);
      top = fmaxf(top, parts[i].weight.top);
    }
    raise(top);
#pragma unroll
    for (Sum& each : parts) {
      each.raise(top);
      weight.sum += each.weight.sum;
#pragma unroll
      for (int i = 0; i < kQuad; ++i) out.at[i] += each.out.at[i];
    }
  }

  // Gives each group of `lanes` adjacent lanes the total of their sums.
  __device__ void add_across(int lanes) {
    float top = weight.top;
#pragma unroll 1
    for (int step = 1; step < lanes; step *= 2) {
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, step));
    }
    raise(top);
#pragma unroll 1
    for (int step = 1; step < lanes; step *= 2) {
      weight.sum += __shfl_xor_sync(kAllLanes, weight.sum, step);
#pragma unroll
      for (float& each : out.at) each += __shfl_xor_sync(kAllLanes, each, step);
    }
  }

 private:
  __device__ void raise(float top) {
    const float kept = power_of_two(weight.top - top);
    weight = {top, weight.sum * kept};
#pragma unroll
    for (float& each : out.at) each *= kept;
  }
};

// Where a query head's sum over one split lies. The row is kSize outputs and a padded weight.
template <int kSize>
struct SumRow {
  static constexpr int kFloats = kSize + kQuad;
  float* at;

  __device__ Sum get(int dim) const {
    return {bit_cast<Weight>(load<2>(at + kSize)), load<kQuad>(at + dim)};
  }
  __device__ void put(const Weight& weight) const {
    store(at + kSize, bit_cast<Pack<float, 2>>(weight));
  }
};

// A request without keys gives zeros.
__device__ inline void finish(const Decode& decode, const Sum& sum, int request, int head,
                              int dim) {
  const float factor = sum.weight.sum == 0 ? 0 : __fdividef(1, sum.weight.sum);
  Pack<float, kQuad> out = sum.out;
#pragma unroll
  for (float& each : out.at) each *= factor;
  using Bits = Pack<uint16_t, kQuad>;
  store(address<uint16_t>(decode.out, request, head, dim),
        decode.dtype == Dtype::kHalf ? bit_cast<Bits>(convert<__half>(out))
                                     : bit_cast<Bits>(convert<__nv_bfloat16>(out)));
}

}  // namespace kvslice
