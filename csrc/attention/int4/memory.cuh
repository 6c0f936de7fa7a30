// This is the shared memory of a warpgroup while it runs narrow items on kvslice_int4.
#pragma once

#include "attention/narrow/memory.cuh"

namespace kvslice {

// A stage holds 32 KB of codes with their centres and scales, or 32 KB of recent tokens.
template <int kSize>
constexpr int kStageTiles = kStageBytes / (kInt4Tokens * kSize);

// A stage holds all its tiles' codes first, aligned for wgmma, and then their centres and scales.
template <int kSize>
struct Int4Stage {
  static constexpr int kCodeBytes = Int4Tile{kSize}.center();
  static constexpr int kOtherBytes = Int4Tile{kSize}.bytes() - kCodeBytes;
  static constexpr int kBytes =
      (kStageBytes + kStageTiles<kSize> * kOtherBytes + 1023) / 1024 * 1024;

  char* bytes;

  __device__ uint32_t codes(int tile) const { return shared_address(bytes) + tile * kCodeBytes; }
  __device__ const char* center(int tile) const { return bytes + kStageBytes + tile * kOtherBytes; }
  __device__ uint32_t scales(int tile, int row) const {
    return shared_address(center(tile)) + 2 * kSize + row * sizeof(__nv_bfloat16);
  }
};

// With heads of 64 the softmax takes most of the time, so wgmma would gain little.
template <int kSize>
constexpr bool kSuitsWgmma = kSize > 64;

template <int kSize>
struct Int4Memory : StagedMemory<2, Int4Stage<kSize>::kBytes> {
  // `GroupCodeProducts` passes each row's rescale factor and softmax weights through these.
  float corrections[2][kMaxInt4Rows];
  alignas(1024) __half weights[kSuitsWgmma<kSize> ? kMaxInt4Rows : 1][kInt4Tokens];
};

// This identifies a warpgroup within its thread block, and locates its shared memory and barrier.
template <int kSize>
struct Int4Group {
  int number, kv_head;

  __device__ Int4Memory<kSize>& memory() const {
    return reinterpret_cast<Int4Memory<kSize>*>(dynamic_shared_memory())[number];
  }
  __device__ void sync() const { Warpgroup{number}.sync(); }
};

// The queries are prepared as for the other compact formats.
template <int kSize>
struct CodeTraits : KernelTraits<Compact<8>, kSize> {
  static constexpr bool kHasCenters = true, kHasFourRowGroups = true;
};

template <int kSize, class Half = __half>
using RecentTraits = KernelTraits<Half, kSize>;

// This addresses a tile's codes in shared memory.
template <int kSize>
using CodeRows = Swizzled<kInt4Tokens, kSize>;

}  // namespace kvslice
