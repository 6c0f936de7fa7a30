// This is the order in which a wide item's codes pass through the ring of keys.
#pragma once

#include "attention/int4/memory.cuh"
#include "attention/wide/ring.cuh"
#include "formats/int4.cuh"

namespace kvslice {

// The tiles come in groups. A group's first buffer holds all its centres, so that one small matrix
// product serves several stages. Each of its other buffers holds a stage of codes.
template <int kSize>
struct CodeBuffers {
  static constexpr int kKeys = Ring<CodeTraits<kSize>>::kKeys, kTiles = kKeys / kInt4Tokens;
  static constexpr int kGroupTiles = 16, kGroupStages = kGroupTiles / kTiles;

  __device__ static int stages(uint32_t keys) { return (keys + kKeys - 1) / kKeys; }
  __device__ static uint32_t of_stage(uint32_t stage) { return stage + stage / kGroupStages + 1; }
  // Returns how many buffers a positive number of stages takes.
  __device__ static uint32_t count(uint32_t stages) { return of_stage(stages - 1) + 1; }
};

}  // namespace kvslice
