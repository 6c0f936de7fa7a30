// The compact formats' rotation: fixed signs, then Sylvester's Hadamard matrix.
//
// That matrix treats every bit of an element's index alike, so some bits may count registers and
// the others lanes. Nothing here divides by the root of the head size. The callers do that once.
#pragma once

#include "common/memory.cuh"

namespace kvslice {

// Bit i says whether element `first` + i is negated, up to the next multiple of 32. `first` lies in
// [kLow, kLow + kRange). These are the bits of SHA-256("kvslice"). A table in memory would cost a
// small step one more trip there.
template <int kLow, int kRange>
__device__ inline uint32_t signs_from(uint32_t first) {
  constexpr uint32_t kWords[] = {0x6781ea45, 0x24fba3d5, 0x0ef65b84, 0x729a1339,
                                 0x19de9ac4, 0x3653b3fa, 0x357a1992, 0x133dff98};
  if constexpr (kRange <= 32) {
    constexpr uint32_t kWord = kWords[kLow / 32];
    return kWord >> first % 32;
  } else {
    const uint32_t low = signs_from<kLow, kRange / 2>(first);
    const uint32_t high = signs_from<kLow + kRange / 2, kRange / 2>(first);
    return first & kRange / 2 ? high : low;
  }
}

template <int N>
__device__ inline void flip_signs(float* elements, uint32_t signs) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    elements[i] = bit_cast<float>(bit_cast<uint32_t>(elements[i]) ^ (signs << 31 - i & 1u << 31));
  }
}

template <int kSize>
constexpr float kInverseRoot = kSize == 64    ? 0.125f
                               : kSize == 128 ? 0.0883883476483184f
                                              : 0.0625f;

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

// Of the heads that each `kLanes` adjacent lanes hold. The whole warp calls this.
template <int kLanes, int N>
__device__ inline void hadamard(Pack<float, N>& x) {
  hadamard<N>([&](int i) -> float& { return x.at[i]; });
#pragma unroll
  for (uint32_t delta = 1; delta < kLanes; delta *= 2) {
    const float sign = threadIdx.x & delta ? -1 : 1;
#pragma unroll
    for (float& each : x.at) each = fmaf(each, sign, __shfl_xor_sync(kAllLanes, each, delta));
  }
}

}  // namespace kvslice
