// `KeyStream` copies the keys and values of narrow items from the paged cache into shared memory.
#pragma once

#include "attention/keys.cuh"
#include "attention/narrow/memory.cuh"
#include "ptx/async_copy.cuh"

namespace kvslice {

// The copies run ahead of the computation, even across the boundary between two items.
template <class F>
class KeyStream {
 public:
  // The stream covers the first `count` items in shared memory.
  __device__ KeyStream(const AttentionArgs& args, Warpgroup group, int count, bool is_read_once)
      : args_(args), group_(group), items_(count), policy_(l2_policy(is_read_once)) {
    look_up();
  }

  // Starts to copy the next stage, if there is one, and always commits one cp.async group. With
  // `kIsFirst`, it computes all the addresses that it can before it waits for the previous kernel.
  template <bool kIsFirst = false>
  __device__ void fetch(int buffer) {
    if (kIsFirst && args_.shape.requests == 1) prefetch_first_stage();
    if (kIsFirst || stage_ < stages_) {
      Run runs[kRuns];
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        const int lane = stage_ % kStagesAtOnce * kRuns + i;
        runs[i] = {__shfl_sync(kAllLanes, own_.block, lane),
                   __shfl_sync(kAllLanes, own_.rows, lane)};
      }
      // The block table's loads are issued first, or they would queue behind the copies.
      if (++stage_ % kStagesAtOnce == 0 && !kIsFirst) look_up();
      copy<kIsFirst>(runs, buffer);
    }
    commit_copies();
  }

 private:
  using Run = KeyRun<F>;
  using Stage = Swizzled<kStageKeys<F>>;

  // A team of threads copies `kRuns` runs of a stage, `kRuns` rows at a time. Each thread always
  // copies the same 16-byte vector of a row. A warp's lanes hold the runs of its upcoming stages.
  static constexpr int kRowVectors = 2 * F::kHeadVectors;
  static constexpr int kTeam = kRowVectors > kWarp ? kRowVectors : kWarp;
  static constexpr int kRuns = kTeam / kRowVectors;
  static constexpr uint32_t kStagesAtOnce = kWarp / kRuns;

  __device__ static int team_row() { return thread_index() / kTeam * kRuns * kMmaKeys; }

  __device__ void look_up() {
    const WorkItem* items = group_.memory().items;
    const int lane = thread_index() % kWarp;
    const int stage = stage_ + lane / kRuns;
    const StagePlace place(lane < items_ ? Stages<kStageKeys<F>>(items[lane]).count : 0, stage);
    stages_ = place.total;
    if (stage >= stages_) return;
    const WorkItem& item = items[place.item];
    const int first_key = Stages<kStageKeys<F>>(item).key(stage - place.first_stage);
    own_ = Run::at(args_, item, first_key + team_row() + lane % kRuns * kMmaKeys);
  }

  // This is used only for a single request. With more, the prefetches would delay the copies.
  __device__ void prefetch_first_stage() const {
    const int lane = thread_index() % kWarp, row = lane / 2;
    const PagedCache& cache = lane % 2 ? args_.value : args_.key;
#pragma unroll 1
    for (int i = 0; i < kRuns; ++i) {
      const Run run{__shfl_sync(kAllLanes, own_.block, i), __shfl_sync(kAllLanes, own_.rows, i)};
      const uint32_t block = run.block;
      if (block >= args_.blocks.limit || row < run.begin() || row >= run.end()) continue;
      const char* from = cache.data + group_.kv_head * cache.head + uint64_t{block} * cache.block +
                         run.offset(cache, row);
#pragma unroll
      for (int byte = 0; byte < F::kHeadVectors * kVectorBytes; byte += kLineBytes) {
        prefetch(from + byte);
      }
      if (F::kIsCompact && lane == 2 * run.begin())
        prefetch(from - row * cache.slot + Run::kScalesOffset);
    }
  }

  template <bool kIsFirst>
  __device__ void copy(const Run (&runs)[kRuns], int buffer) const {
    const uint32_t vector = thread_index() % kRowVectors,
                   own_row = thread_index() % kTeam / kRowVectors;
    const PagedCache& cache = vector < F::kHeadVectors ? args_.key : args_.value;
    const char* const head =
        cache.data + group_.kv_head * cache.head + vector % F::kHeadVectors * kVectorBytes;
    const uint32_t to = shared_address(group_.memory().stages[buffer]) +
                        Stage::offset(team_row() + own_row, vector);

    const auto start_copies = [&](bool are_whole) {
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        const Run& run = runs[i];
        const int block = are_whole ? run.block : checked(args_.blocks, run.block);
        const uint32_t first = own_row - run.begin(), count = run.valid_rows(block);
        const uint64_t to_block = Run::block_offset(cache, block);
        if constexpr (F::kIsCompact) {
          const uint32_t lane = thread_index() % kWarp;
          copy_word_async(shared_address(group_.kv_scales(buffer) + 2 * team_row() +
                                         i * kTileScales + scale_place(lane)),
                          args_.key.data + group_.kv_head * cache.head + to_block +
                              run.offset(cache, 0) + Run::kScalesOffset + lane * sizeof(float),
                          are_whole || lane % kMmaKeys - run.begin() < count);
          if (vector >= F::kHeadVectors + F::kValueVectors) continue;
        }
        const char* from = head + to_block + run.offset(cache, own_row);
#pragma unroll
        for (uint32_t row = 0; row < kMmaKeys; row += kRuns) {
          copy_async_with(Stage::below(to, i * kMmaKeys + row), from + uint64_t{row} * cache.slot,
                          are_whole || first + row < count, policy_);
        }
      }
    };

    bool are_whole = !kIsFirst;
#pragma unroll
    for (const Run& run : runs) {
      are_whole &= run.is_whole() & static_cast<uint32_t>(run.block) < args_.blocks.limit;
    }
    if constexpr (kIsFirst) pdl_wait();
    are_whole ? start_copies(true) : start_copies(false);
  }

  const AttentionArgs& args_;
  const Warpgroup group_;
  const int items_;
  const uint64_t policy_;
  uint32_t stage_ = 0;
  int stages_;
  Run own_ = {};
};

}  // namespace kvslice
