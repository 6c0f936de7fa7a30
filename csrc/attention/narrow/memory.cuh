// This is the shared memory of one warpgroup while it runs narrow items.
#pragma once

#include "attention/layout.cuh"
#include "ptx/barriers.cuh"

namespace kvslice {

constexpr int kStages = 3, kStageBytes = 32 * 1024, kItemsAtOnce = 24;

// Each row of a stage holds a key and then its value, in the cache's own format.
template <class F>
constexpr int kStageKeys = kStageBytes / (2 * F::kHeadVectors * kVectorBytes);

// Only Hopper has spare shared memory for a compact cache's scales. Other GPUs use their last stage
// buffer for them.
template <class F>
constexpr int kBuffers = F::kIsCompact && !kHasWgmma ? kStages - 1 : kStages;
constexpr int kStageScales = 16 * kTileScales;

template <int kCount, int kBytes>
struct alignas(1024) StagedMemory {
  char stages[kCount][kBytes];
  WorkItem items[kItemsAtOnce];
  // The epilogue needs these. They are kept in shared memory because the mainloop uses all
  // registers.
  Member members[kGroupRows];
  float value_scale;
  SoftmaxState states[kGroupWarps][kWarpRows];
};
using NarrowMemory = StagedMemory<kStages, kStageBytes>;
static_assert(sizeof(NarrowMemory) <= 99 * 1024, "sm_86 gives a thread block no more");

constexpr int kNarrowBytes = sizeof(NarrowMemory) + kStages * kStageScales * sizeof(float);

// This identifies a warpgroup within its thread block, and locates its shared memory and barrier.
struct Warpgroup {
  int number, kv_head;

  __device__ NarrowMemory& memory() const {
    return *reinterpret_cast<NarrowMemory*>(dynamic_shared_memory() + number * kNarrowBytes);
  }

  __device__ float* kv_scales(int buffer) const {
    void* const all = kHasWgmma ? static_cast<void*>(&memory() + 1) : memory().stages[kStages - 1];
    return static_cast<float*>(all) + buffer * kStageScales;
  }

  __device__ void sync() const {
    kHasWgmma ? sync_at(kGroupBarrier + number, kWarpgroup) : __syncthreads();
  }
};

}  // namespace kvslice
