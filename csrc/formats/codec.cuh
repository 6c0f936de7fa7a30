// These are the codecs that copy elements or quantise them to fp8, and their conversions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cfloat>
#include <type_traits>

#include "common/memory.cuh"

namespace kvslice {

template <class To, class From, int N>
__device__ inline Pack<To, N> convert(const Pack<From, N>& from) {
  Pack<To, N> to;
#pragma unroll
  for (int i = 0; i < N; ++i) to.at[i] = static_cast<To>(from.at[i]);
  return to;
}

__device__ inline float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Rounds two numbers to `Half`, and packs them into one word.
template <class Half>
__device__ inline uint32_t pack_pair(float first, float second) {
  if constexpr (std::is_same_v<Half, __half>) {
    return bit_cast<uint32_t>(__floats2half2_rn(first, second));
  } else {
    return bit_cast<uint32_t>(__floats2bfloat162_rn(first, second));
  }
}

template <class Half>
__device__ inline Pack<float, 2> unpack_pair(uint32_t word) {
  if constexpr (std::is_same_v<Half, __half>) {
    return convert<float>(bit_cast<Pack<Half, 2>>(word));
  } else {
    return {{bit_cast<float>(word << 16), bit_cast<float>(word & 0xffff0000)}};
  }
}

// Converts four e4m3 numbers to two words of float16 pairs. The conversion is exact.
__device__ inline Pack<uint32_t, 2> e4m3_to_half(uint32_t bytes) {
  Pack<uint32_t, 2> words;
#if __CUDA_ARCH__ >= 890
  // In this form the instruction selects the upper two bytes itself, which saves a shift.
  asm("{\n.reg .b16 low, high;\nmov.b32 {low, high}, %2;\n"
      "cvt.rn.f16x2.e4m3x2 %0, low;\ncvt.rn.f16x2.e4m3x2 %1, high;\n}"
      : "=r"(words.at[0]), "=r"(words.at[1])
      : "r"(bytes));
#else
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    // Move the fields into place, and correct the exponent's bias by a product with 2^8. Only in
    // NaN are all seven bits set, so only there does the sum carry into the exponent's top bit.
    const uint32_t high = __byte_perm(bytes, 0, i ? 0x3424 : 0x1404);
    const uint32_t magnitude = high >> 1 & 0x3f803f80, nan = magnitude + 0x00800080 & 0x40004000;
    const auto moved = bit_cast<__half2>(high & 0x80008000 | magnitude | nan);
    words.at[i] = bit_cast<uint32_t>(__hmul2(moved, __float2half2_rn(256)));
  }
#endif
  return words;
}

// This is a scale in the form that `to_fp8` divides by. That needs a positive scale, and a
// remainder that neither overflows nor underflows. So a negative or extreme scale is first
// multiplied, with the values, by an exact factor.
struct Fp8Divisor {
  bool has_factor;
  float factor = 1, reciprocal, finite_scale;

  __device__ Fp8Divisor(float scale) : has_factor(!(scale >= 0x1p-60f && scale <= 0x1p60f)) {
    if (has_factor) {
      const float magnitude = fabsf(scale);
      factor = copysignf(magnitude < 0x1p-60f  ? 0x1p90f
                         : magnitude > 0x1p60f ? 0x1p-70f
                                               : 1,
                         scale);
      scale = __fmul_rn(scale, factor);
    }
    reciprocal = __frcp_rn(scale), finite_scale = fminf(scale, FLT_MAX);
  }
};

// Divides by a scale, rounds to nearest even, and saturates.
//
// Multiplying by the reciprocal alone would give other bytes than a division does. One correction
// with the exact remainder gives the correctly rounded quotient, in a third of a division's
// instructions. A quotient above 2^20 saturates in both formats, and is not corrected.
template <int N>
__device__ inline Pack<uint8_t, N> to_fp8(Pack<float, N> x, Fp8Divisor divisor,
                                          CacheFormat format) {
  const auto [has_factor, factor, reciprocal, finite_scale] = divisor;
  if (has_factor) {
#pragma unroll
    for (float& value : x.at) value = __fmul_rn(value, factor);
  }
#pragma unroll
  for (float& value : x.at) {
    const float estimate = __fmul_rn(value, reciprocal);
    // The remainder is computed with the opposite sign, which preserves -0.
    const float excess = __fmaf_rn(estimate, finite_scale, -value);
    value = fabsf(estimate) < 0x1p20f ? __fmaf_rn(-excess, reciprocal, estimate) : estimate;
  }

  uint16_t pairs[(N + 1) / 2];
  const auto round_to = [&](__nv_fp8_interpretation_t kind) {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      pairs[i / 2] = __nv_cvt_float2_to_fp8x2({x.at[i], x.at[(i + 1) % N]}, __NV_SATFINITE, kind);
    }
  };
  format == CacheFormat::kE4M3 ? round_to(__NV_E4M3) : round_to(__NV_E5M2);
  return bit_cast<Pack<uint8_t, N>>(pairs);
}

// A codec loads its `scale` separately from `encode`, so that this load overlaps with the others.
template <class Bits>
struct Copy {
  using In = Bits;
  using Out = Bits;
  using Divisor = float;

  __device__ static float scale(const Scale&, uint32_t) { return 1; }

  template <int N>
  __device__ static Pack<Out, N> encode(const Pack<In, N>& x, Divisor, CacheFormat) {
    return x;
  }
};

template <class Float>
struct Quantize {
  using In = Float;
  using Out = uint8_t;
  using Divisor = Fp8Divisor;

  __device__ static float scale(const Scale& scale, uint32_t head) {
    return scale.data[head * scale.head];
  }

  template <int N>
  __device__ static Pack<Out, N> encode(const Pack<In, N>& x, Divisor divisor, CacheFormat format) {
    return to_fp8(convert<float>(x), divisor, format);
  }
};

}  // namespace kvslice
