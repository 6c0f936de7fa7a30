// The compact formats rotate each vector: they flip fixed signs, and then apply the Hadamard
// transform with Sylvester's matrix.
//
// That matrix treats every bit of an element's index alike, so some bits may select a register and
// the others a lane. Nothing here divides by the square root of the head size. The callers do that
// once.
#pragma once

#include "common/memory.cuh"

namespace kvslice {

// Returns a mask whose bit i says whether element `first` + i is negated. It is valid up to the
// next multiple of 32 elements, and `first` must lie in [kLow, kLow + kRange). The words are the
// bits of SHA-256("kvslice"). They are immediates because a table would add a memory latency to a
// small step.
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

// Applies the Hadamard transform in place to the N numbers `element(i)`.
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

// Applies the Hadamard transform to a head that is spread over `kLanes` adjacent lanes. The whole
// warp must call this.
template <int kLanes, int N>
__device__ inline void hadamard(Pack<float, N>& x, uint32_t thread = threadIdx.x) {
  hadamard<N>([&](int i) -> float& { return x.at[i]; });
#pragma unroll
  for (uint32_t delta = 1; delta < kLanes; delta *= 2) {
    const float sign = thread & delta ? -1 : 1;
#pragma unroll
    for (float& each : x.at) each = fmaf(each, sign, __shfl_xor_sync(kAllLanes, each, delta));
  }
}

}  // namespace kvslice
