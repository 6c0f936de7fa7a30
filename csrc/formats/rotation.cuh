// The compact formats' rotation: fixed signs, then Sylvester's Hadamard matrix.
//
// That matrix treats every bit of an element's index alike, so some bits may count registers and
// the others lanes. Nothing here divides by the root of the head size. The callers do that once.
#pragma once

#include "common/memory.cuh"

namespace kvslice {

// Bit i says whether element `first` + i is negated, up to the next multiple of 32. These are the
// bits of SHA-256("kvslice"). A table in memory would cost a small step one more trip there.
__device__ inline uint32_t signs_from(uint32_t first) {
  constexpr uint32_t kWords[] = {0x6781ea45, 0x24fba3d5, 0x0ef65b84, 0x729a1339,
                                 0x19de9ac4, 0x3653b3fa, 0x357a1992, 0x133dff98};
  uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) word = first / 32 == i ? kWords[i] : word;
  return word >> first % 32;
}

template <int N>
__device__ inline void flip_signs(float* elements, uint32_t first) {
  const uint32_t signs = signs_from(first);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    elements[i] = bit_cast<float>(bit_cast<uint32_t>(elements[i]) ^ signs >> i << 31);
  }
}

// Of the N numbers `element(i)`, in place.
template <int N, class Element>
__device__ inline void hadamard(Element element) {
#pragma unroll
  for (int span = 1; span < N; span *= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i & span) continue;
      const float a = element(i), b = element(i + span);
      element(i) = a + b, element(i + span) = a - b;
    }
  }
}

// Of the heads that each `lanes` adjacent lanes hold. The whole warp calls this.
template <int N>
__device__ inline void hadamard(Pack<float, N>& x, uint32_t lanes) {
  hadamard<N>([&](int i) -> float& { return x.at[i]; });
  for (uint32_t step = 1; step < lanes; step *= 2) {
    const float sign = threadIdx.x & step ? -1 : 1;
#pragma unroll
    for (float& each : x.at) each = fmaf(each, sign, __shfl_xor_sync(kAllLanes, each, step));
  }
}

}  // namespace kvslice
