// The shared memory of one warpgroup while it runs narrow items.
#pragma once

#include "attention/layout.cuh"
#include "ptx/barriers.cuh"

namespace kvslice {

constexpr int kStages = 3, kStageBytes = 32 * 1024, kItemsAtOnce = 24;

// A row of a stage holds a key and then its value, as cached.
template <class F>
constexpr int kStageKeys = kStageBytes / (2 * F::kHeadVectors * kVectorBytes);

// Hopper has room for a compact cache's steps. Other GPUs give up their last stage for them.
template <class F>
constexpr int kBuffers = F::kIsCompact && !kHasWgmma ? kStages - 1 : kStages;
constexpr int kStageScales = 16 * kTileScales;

struct alignas(1024) NarrowMemory {
  char stages[kStages][kStageBytes];
  WorkItem items[kItemsAtOnce];
  // For the end of the current item. They wait here because the registers are full.
  Member members[kGroupRows];
  float value_scale;
  SoftmaxState states[kGroupWarps][kWarpRows];
};
static_assert(sizeof(NarrowMemory) <= 99 * 1024, "sm_86 gives a thread block no more");

constexpr int kNarrowBytes = sizeof(NarrowMemory) + kStages * kStageScales * sizeof(float);

// A warpgroup's number in its thread block, and what follows from it.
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
