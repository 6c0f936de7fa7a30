// The tensor cores' product of 16 x 16 by 16 x 8, and how numbers become its operands.
#pragma once

#include <type_traits>

#include "codec.cuh"

namespace kvslice {

// What elements are multiplied as. Every fp8 value is also a half.
template <class Element>
using Factor = std::conditional_t<sizeof(Element) == 1, __half, Element>;

// Lane 4g + t holds two numbers in each word:
//   a    rows g, g + 8, g, g + 8, at columns (2t, 2t + 1) twice, then (2t + 8, 2t + 9) twice
//   b    column g, at rows (2t, 2t + 1), then (2t + 8, 2t + 9)
//   sum  row g, then row g + 8, at columns 2t and 2t + 1
template <class F>
__device__ inline void multiply_add(Pack<float, 4>& sum, const Pack<uint32_t, 4>& a,
                                    const Pack<uint32_t, 2>& b) {
#define KVSLICE_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum.at[0]), "+f"(sum.at[1]), "+f"(sum.at[2]), "+f"(sum.at[3])   \
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b.at[0]), "r"(b.at[1]))
  if constexpr (std::is_same_v<F, __half>) {
    KVSLICE_MMA("f16");
  } else {
    KVSLICE_MMA("bf16");
  }
#undef KVSLICE_MMA
}

// Elements 2i and 2i + 1 of a run that was loaded as words, as one word of factors.
template <class Element, int N>
__device__ inline uint32_t factor_pair(const Pack<uint32_t, N>& words, int i) {
  if constexpr (sizeof(Element) == 1) {
    const uint16_t bytes = words.at[i / 2] >> i % 2 * 16;
    return bit_cast<uint32_t>(__nv_cvt_fp8x2_to_halfraw2(bytes, __NV_E4M3));
  } else {
    return words.at[i];
  }
}

// Rounds two numbers to a word of factors, and leaves in them what the rounding lost.
template <class F>
__device__ inline uint32_t take_pair(float& first, float& second) {
  const auto pair = convert<F>(Pack<float, 2>{{first, second}});
  first -= static_cast<float>(pair.at[0]);
  second -= static_cast<float>(pair.at[1]);
  return bit_cast<uint32_t>(pair);
}

}  // namespace kvslice
