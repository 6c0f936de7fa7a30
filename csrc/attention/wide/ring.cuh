// This is the shared memory of a thread block while it runs wide items, which have many rows.
//
// The producer warpgroup copies stages of keys and of values into two ring buffers, and converts a
// quantised cache to 16 bits. The stages of all items follow each other without a pause. Two
// consumer warpgroups read them.
#pragma once

#include "attention/keys.cuh"
#include "attention/narrow/memory.cuh"
#include "ptx/barriers.cuh"

namespace kvslice {

constexpr bool kKeyRing = false, kValueRing = true;

template <class F>
struct Ring {
  static constexpr int kKeys = F::kSize <= 128 ? 128 : 64;  // A stage has this many keys.
  static constexpr int kRowBytes = F::kSize * sizeof(uint16_t), kStageBytes = kKeys * kRowBytes;
  using Stage = Swizzled<kKeys>;
  using QueryTile = Swizzled<kGroupRows>;

  // Each ring has `kDepth` stages, and a quantised cache also has `kRaw` buffers for bytes that
  // await conversion. Both are as many as shared memory holds.
  static constexpr int kDepth = F::kSize == 64 || (F::kSize == 128 && !F::kIsQuantized) ? 3 : 2;
  static constexpr int kRaw = !F::kIsQuantized ? 0 : F::kSize <= 128 ? 3 : 2;
  // A stage's scales are copied with its raw keys, and are needed until its softmax. They have
  // enough buffers for that whole time, so they need no barrier.
  static constexpr int kScaleStages = F::kIsCompact ? kRaw + kDepth : 1;

  static constexpr int kStagesAt = 2 * kGroupRows * kRowBytes;
  static constexpr int kRawAt = kStagesAt + 2 * kDepth * kStageBytes;
  static constexpr int kScalesAt = kRawAt + kRaw * kStageBytes / 2;
  static constexpr int kItemsAt = kPairBytes - 1024;
  static constexpr int kBarriersAt = kItemsAt + kPairThreads / kWarp * sizeof(WorkItem);
  static_assert(kScalesAt + kScaleStages * 2 * kKeys * sizeof(float) <= kItemsAt);
  static_assert(2 * kNarrowBytes <= kItemsAt, "Narrow items must not overwrite the barriers.");

  __device__ static char* queries(int consumer) {
    return dynamic_shared_memory() + consumer * kGroupRows * kRowBytes;
  }
  __device__ static char* stage(bool is_value, uint32_t number) {
    return dynamic_shared_memory() + kStagesAt + place(is_value, number) * kStageBytes;
  }
  __device__ static char* raw(uint32_t number) {
    return dynamic_shared_memory() + kRawAt + number % kRaw * (kStageBytes / 2);
  }
  __device__ static float* kv_scales(uint32_t number) {
    return reinterpret_cast<float*>(dynamic_shared_memory() + kScalesAt) +
           number % kScaleStages * 2 * kKeys;
  }
  __device__ static WorkItem& item_of(int warp) {
    return reinterpret_cast<WorkItem*>(dynamic_shared_memory() + kItemsAt)[warp];
  }

  // Every producer thread arrives at the full barrier, and every consumer warp at the empty
  // barrier.
  __device__ static PhaseBarrier full(bool is_value, uint32_t number) {
    return barrier(2 * place(is_value, number));
  }
  __device__ static PhaseBarrier empty(bool is_value, uint32_t number) {
    return barrier(2 * place(is_value, number) + 1);
  }
  __device__ static uint32_t phase(uint32_t number) { return number / kDepth; }

  // Initialises the barriers. All threads of the block must call this.
  __device__ static void start() {
    const uint32_t i = threadIdx.x;
    if (i < 4 * kDepth) barrier(i).start(i % 2 ? 2 * kGroupWarps : kWarpgroup);
    __syncthreads();
  }

 private:
  __device__ static uint32_t place(bool is_value, uint32_t number) {
    return is_value * kDepth + number % kDepth;
  }
  __device__ static PhaseBarrier barrier(uint32_t index) {
    return {shared_address(dynamic_shared_memory() + kBarriersAt + index * sizeof(uint64_t))};
  }
};

// This iterates over a pair's work items. Each warp advances independently.
template <class F>
class PairItems {
 public:
  __device__ PairItems(Warpgroup group, const WorkItem& first)
      : warp_(group.number * kGroupWarps + uniform(thread_index() / kWarp)),
        next_(first.next),
        stop_(first.stop) {
    enter(first);
  }

  __device__ const WorkItem& current() const { return Ring<F>::item_of(warp_); }

  // Moves to the next item, and returns whether there was one.
  __device__ bool advance(const Plan& plan) {
    if (next_ == stop_) return false;
    __syncwarp();
    enter(plan.items[next_++]);
    return true;
  }

 private:
  __device__ void enter(const WorkItem& item) const {
    if (threadIdx.x % kWarp == 0) Ring<F>::item_of(warp_) = item;
    __syncwarp();
  }

  const int warp_;
  int next_, stop_;
};

}  // namespace kvslice
