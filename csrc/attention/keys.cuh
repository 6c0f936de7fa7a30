// These types give the order in which a work item's keys are read, and their addresses in the
// cache.
#pragma once

#include "attention/layout.cuh"

namespace kvslice {

// This divides an item's keys into pipeline stages of `kKeys` keys.
template <int kKeys>
struct Stages {
  int first_key, count, start_offset;

  __device__ Stages(int begin, int end, uint32_t skipped_keys = 0)
      : first_key(begin & -kMmaKeys),
        count(uint32_t(end - first_key + kKeys - 1) / kKeys),
        start_offset(skipped_keys / kKeys) {}
  __device__ explicit Stages(const WorkItem& item)
      : Stages(item.begin, item.end, item.start_offset) {}

  __device__ int key(int stage) const {
    const int shifted = stage + start_offset;
    return first_key + (shifted < count ? shifted : shifted - count) * kKeys;
  }
};

// This finds the item that holds a stage, where the stages of several items are numbered together.
struct StagePlace {
  int total, item = 0, first_stage = 0;

  // Lane i gives the number of stages of item i, and each lane may look for another stage.
  __device__ StagePlace(int own_count, int stage) {
    const int stop = inclusive_warp_sum(own_count);
    total = __shfl_sync(kAllLanes, stop, kWarp - 1);
#pragma unroll
    for (int span = kWarp / 2; span > 0; span /= 2) {
      const int passed = __shfl_sync(kAllLanes, stop, item + span - 1);
      if (passed <= stage) item += span, first_stage = passed;
    }
  }
};

// A run is 16 adjacent keys. Keys outside the work item must be copied as zeros, because the cache
// may hold NaN there, and a softmax weight of 0 would not cancel that.
template <class F>
struct KeyRun {
  static constexpr int kCompactBytes = CompactTile{F::kSize, F::kValueBits}.bytes();
  static constexpr int kScalesOffset = CompactTile{F::kSize, F::kValueBits}.scales();

  int block;
  // Bits 10 and up hold the run's index in its block. Bits 5 to 9 count the unused rows at its
  // start, and bits 0 to 4 those at its end.
  uint32_t rows;

  // This issues the load of `block`, and does not wait for it.
  __device__ static KeyRun at(const AttentionArgs& args, const WorkItem& item, int key) {
    const auto [column, slot] = divide(key, args.block_size);
    const int before = max(item.begin - key, 0);
    const int after = min(max(key + kMmaKeys - item.end, 0), kMmaKeys);
    KeyRun run = {0, slot / kMmaKeys << 10 | before << 5 | after};
    if (key < item.end) run.block = entry(args.table, item.request, column);
    return run;
  }

  // Returns the byte offset of one of the run's rows within a head of the block.
  __device__ uint64_t offset(const PagedCache& cache, uint32_t row) const {
    if constexpr (F::kIsCompact) return (rows >> 10) * kCompactBytes + row * cache.slot;
    return uint64_t{(rows >> 10) * kMmaKeys + row} * cache.slot;
  }

  // These two take the run's block after the bounds check. A block of -1 has no rows to copy.
  __device__ static uint64_t block_offset(const PagedCache& cache, int block) {
    return uint64_t{static_cast<uint32_t>(max(block, 0))} * cache.block;
  }
  __device__ uint32_t valid_rows(int block) const { return block < 0 ? 0 : end() - begin(); }

  __device__ bool is_whole() const { return rows % 1024 == 0; }
  __device__ int begin() const { return rows >> 5 & 31; }
  __device__ int end() const { return kMmaKeys - (rows & 31); }
};

}  // namespace kvslice
