// How source elements become cache elements: unchanged, or as fp8.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cfloat>

#include "common.cuh"

namespace kvslice {

template <class To, class From, int N>
__device__ inline Pack<To, N> convert(const Pack<From, N>& from) {
  Pack<To, N> to;
#pragma unroll
  for (int i = 0; i < N; ++i) to.at[i] = static_cast<To>(from.at[i]);
  return to;
}

// Divide by `scale`, round to nearest even, saturate.
//
// Multiplying by the reciprocal alone gives other bytes than a division. One correction by the
// exact remainder makes it the rounded quotient, for a third of a division's instructions. That
// needs a positive scale, and a remainder that neither overflows nor underflows. So an odd scale
// is first moved, with the values, by an exact factor; and a quotient above 2^20, which saturates
// in both formats, stays uncorrected.
template <int N>
__device__ inline Pack<uint8_t, N> to_fp8(Pack<float, N> x, float scale, Encoding encoding) {
  if (!(scale >= 0x1p-60f && scale <= 0x1p60f)) {
    const float size = fabsf(scale);
    const float factor = copysignf(size < 0x1p-60f  ? 0x1p90f
                                   : size > 0x1p60f ? 0x1p-70f
                                                    : 1,
                                   scale);
    scale = __fmul_rn(scale, factor);
#pragma unroll
    for (float& value : x.at) value = __fmul_rn(value, factor);
  }
  const float reciprocal = __frcp_rn(scale), finite_scale = fminf(scale, FLT_MAX);
#pragma unroll
  for (float& value : x.at) {
    const float estimate = __fmul_rn(value, reciprocal);
    const float excess = __fmaf_rn(estimate, finite_scale, -value);  // This sign keeps a -0.
    value = fabsf(estimate) < 0x1p20f ? __fmaf_rn(-excess, reciprocal, estimate) : estimate;
  }

  uint16_t pairs[(N + 1) / 2];
  const auto round_to = [&](__nv_fp8_interpretation_t format) {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      pairs[i / 2] = __nv_cvt_float2_to_fp8x2({x.at[i], x.at[(i + 1) % N]}, __NV_SATFINITE, format);
    }
  };
  encoding == Encoding::kE4M3 ? round_to(__NV_E4M3) : round_to(__NV_E5M2);
  return bit_cast<Pack<uint8_t, N>>(pairs);
}

// A codec's `scale` is apart from its `encode` so that this load is in flight with the others.
template <class Bits>
struct Copy {
  using In = Bits;
  using Out = Bits;

  __device__ static float scale(const Scale&, uint32_t) { return 1; }

  template <int N>
  __device__ static Pack<Out, N> encode(const Pack<In, N>& x, float, Encoding) {
    return x;
  }
};

template <class Float>
struct Quantize {
  using In = Float;
  using Out = uint8_t;

  __device__ static float scale(const Scale& scale, uint32_t head) {
    return scale.data[head * scale.head];
  }

  template <int N>
  __device__ static Pack<Out, N> encode(const Pack<In, N>& x, float scale, Encoding encoding) {
    return to_fp8(convert<float>(x), scale, encoding);
  }
};

}  // namespace kvslice
