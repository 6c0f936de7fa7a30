// These are the constants of kvslice_int4, and the arithmetic that its encoder and its gather
// share. docs/compact.md specifies the bytes.
#pragma once

#include "formats/codec.cuh"
#include "formats/rotation.cuh"

namespace kvslice {

// A code stands for its distance from its zero point, times a scale.
constexpr float kKeyZero = 127.5f, kValueZero = 3.5f, kCenterZero = 32767.5f;
constexpr int kInt4ValueBits = 3, kValueMask = (1 << kInt4ValueBits) - 1;

// In the encoder and in the gather, a lane holds this many adjacent elements of a head.
constexpr int kInt4Run = kVectorBytes;
using Int4Run = Pack<float, kInt4Run>;

// The centre's first low byte is also the float32 exponent of the centre's step.
__device__ inline float center_step(uint32_t exponent) { return bit_cast<float>(exponent << 23); }

// Odd tokens store their values negated. See `kOddTokenSign` for the reason.
__device__ inline float value_sign(uint32_t token) { return token % 2 ? -1 : 1; }

// Returns the start of the tile that holds `slot`, which is a block and an offset in that block.
template <int kSize>
__device__ inline char* int4_tile(const CompactCache& cache, Division slot, uint32_t head) {
  return cache.data + slot.quotient * cache.block + head * cache.head +
         slot.remainder / kInt4Tokens * Int4Tile{kSize}.bytes();
}

}  // namespace kvslice
