// Copies the keys and values of a run of work items from the paged cache into shared memory.
#pragma once

#include "attention/layout.cuh"
#include "ptx/async_copy.cuh"

namespace kvslice {

// The stages of one work item, in the order in which they are read.
template <class F>
struct Stages {
  int first_key, count, rotation;

  __device__ explicit Stages(const WorkItem& item)
      : first_key(item.begin & -kMmaKeys),
        count(uint32_t(item.end - first_key + F::kStageKeys - 1) / F::kStageKeys),
        rotation(uint32_t(item.rotation) / F::kStageKeys) {}

  __device__ int key(int stage) const {
    const int rotated = stage + rotation;
    return first_key + (rotated < count ? rotated : rotated - count) * F::kStageKeys;
  }
};

// The stream runs ahead of the computation, also from one item into the next. Keys outside an
// item's range become zeros: the cache may hold NaN there, which a weight of 0 would not hide.
template <class F>
class KeyStream {
 public:
  // Over `count` adjacent items in shared memory.
  __device__ KeyStream(const AttentionArgs& args, int first_item, int count, bool is_read_once)
      : args_(args), first_item_(first_item), items_(count), policy_(l2_policy(is_read_once)) {
    look_up();
  }

  // Starts to copy the next stage, if there is one. Either way it commits one group of copies.
  // With `kIsFirst`, it does all that it can before it waits for the previous kernel.
  // A compact cache's steps go to the buffer `steps`.
  template <bool kIsFirst = false>
  __device__ void fetch(int buffer, int steps) {
    if (kIsFirst && args_.shape.requests == 1) prefetch_first_stage();
    if (kIsFirst || stage_ < stages_) {
      Tile tiles[kTiles];
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        const int lane = stage_ % kStagesAtOnce * kTiles + i;
        tiles[i] = {__shfl_sync(kAllLanes, own_.block, lane),
                    __shfl_sync(kAllLanes, own_.rows, lane)};
      }
      // These loads go first, or they would queue behind the copies.
      if (++stage_ % kStagesAtOnce == 0 && !kIsFirst) look_up();
      copy<kIsFirst>(tiles, shared_address(shared_memory().stages[buffer]), steps);
    }
    commit_copies();
  }

 private:
  // A team of threads copies `kTiles` tiles of a stage, and as many rows at once. Each thread keeps
  // to one piece of a row. The lanes of a warp hold the tiles of its next stages.
  static constexpr int kRowPieces = 2 * F::kHeadPieces;
  static constexpr int kTeam = kRowPieces > kWarp ? kRowPieces : kWarp;
  static constexpr int kTiles = kTeam / kRowPieces;
  static constexpr uint32_t kStagesAtOnce = kWarp / kTiles;

  static constexpr int kTileBytes = CompactTile{F::kSize, F::kValueBits}.bytes();
  static constexpr int kStepsOffset = CompactTile{F::kSize, F::kValueBits}.steps();

  struct Tile {
    int block;
    uint32_t rows;  // Its place in the block, then 5 bits each for the unused rows at either end.

    // Where one of its rows lies within a head of the block.
    __device__ uint64_t offset(const PagedCache& cache, uint32_t row) const {
      if constexpr (F::kIsCompact) return (rows >> 10) * kTileBytes + row * cache.slot;
      return uint64_t{(rows >> 10) * kMmaKeys + row} * cache.slot;
    }
    __device__ bool is_whole() const { return rows % 1024 == 0; }
    __device__ int begin() const { return rows >> 5 & 31; }
    __device__ int end() const { return kMmaKeys - (rows & 31); }
  };

  __device__ static int team_row() { return thread_index() / kTeam * kTiles * kMmaKeys; }

  __device__ void look_up() {
    const WorkItem* items = shared_memory().items + first_item_;
    const int lane = thread_index() % kWarp;
    const int stop = inclusive_warp_sum(lane < items_ ? Stages<F>(items[lane]).count : 0);
    stages_ = __shfl_sync(kAllLanes, stop, kWarp - 1);

    const int stage = stage_ + lane / kTiles;
    int index = 0, first_stage = 0;
#pragma unroll
    for (int step = kWarp / 2; step > 0; step /= 2) {
      const int passed = __shfl_sync(kAllLanes, stop, index + step - 1);
      if (passed <= stage) index += step, first_stage = passed;
    }
    if (stage >= stages_) return;
    const WorkItem& item = items[index];
    const int key =
        Stages<F>(item).key(stage - first_stage) + team_row() + lane % kTiles * kMmaKeys;
    const auto [column, slot] = divide(key, args_.block_size);
    const int before = max(item.begin - key, 0),
              after = min(max(key + kMmaKeys - item.end, 0), kMmaKeys);
    own_ = {0, slot / kMmaKeys << 10 | before << 5 | after};
    if (key < item.end) own_.block = entry(args_.table, item.request, column);
  }

  // With more than one request, the prefetches would queue up and delay the copies.
  __device__ void prefetch_first_stage() const {
    const int lane = thread_index() % kWarp, row = lane / 2;
    const PagedCache& cache = lane % 2 ? args_.value : args_.key;
#pragma unroll 1
    for (int i = 0; i < kTiles; ++i) {
      const Tile tile{__shfl_sync(kAllLanes, own_.block, i), __shfl_sync(kAllLanes, own_.rows, i)};
      const uint32_t block = tile.block;
      if (block >= args_.blocks.limit || row < tile.begin() || row >= tile.end()) continue;
      const char* from = cache.data + own_kv_head() * cache.head + uint64_t{block} * cache.block +
                         tile.offset(cache, row);
#pragma unroll
      for (int byte = 0; byte < F::kHeadPieces * kPieceBytes; byte += kLineBytes) {
        prefetch(from + byte);
      }
      if (F::kIsCompact && lane == 2 * tile.begin())
        prefetch(from - row * cache.slot + kStepsOffset);
    }
  }

  template <bool kIsFirst>
  __device__ void copy(const Tile (&tiles)[kTiles], uint32_t to, int steps) const {
    const uint32_t piece = thread_index() % kRowPieces,
                   own_row = thread_index() % kTeam / kRowPieces;
    const PagedCache& cache = piece < F::kHeadPieces ? args_.key : args_.value;
    const char* const head =
        cache.data + own_kv_head() * cache.head + piece % F::kHeadPieces * kPieceBytes;
    to += F::Stage::offset(team_row() + own_row, piece);

    const auto start_copies = [&](bool are_whole) {
#pragma unroll
      for (int i = 0; i < kTiles; ++i) {
        const Tile& tile = tiles[i];
        const int block = are_whole ? tile.block : checked(args_.blocks, tile.block);
        const uint32_t first = own_row - tile.begin(),
                       count = block < 0 ? 0 : tile.end() - tile.begin();
        const uint64_t to_block = uint64_t{static_cast<uint32_t>(max(block, 0))} * cache.block;
        if constexpr (F::kIsCompact) {
          const uint32_t lane = thread_index() % kWarp;
          copy_word_async(
              shared_address(steps_of_stage(steps) + 2 * team_row() + i * kTileSteps + lane),
              args_.key.data + own_kv_head() * cache.head + to_block + tile.offset(cache, 0) +
                  kStepsOffset + lane * sizeof(float),
              are_whole || lane % kMmaKeys - tile.begin() < count);
          if (piece >= F::kHeadPieces + F::kValuePieces) continue;
        }
        const char* from = head + to_block + tile.offset(cache, own_row);
#pragma unroll
        for (uint32_t row = 0; row < kMmaKeys; row += kTiles) {
          copy_async((to ^ row % 8 * kPieceBytes) + (i * kMmaKeys + row) * kLineBytes,
                     from + uint64_t{row} * cache.slot, are_whole || first + row < count, policy_);
        }
      }
    };

    bool are_whole = !kIsFirst;
#pragma unroll
    for (const Tile& tile : tiles) {
      are_whole &= tile.is_whole() & static_cast<uint32_t>(tile.block) < args_.blocks.limit;
    }
    if constexpr (kIsFirst) pdl_wait();
    are_whole ? start_copies(true) : start_copies(false);
  }

  const AttentionArgs& args_;
  const int first_item_, items_;
  const uint64_t policy_;
  uint32_t stage_ = 0;
  int stages_;
  Tile own_ = {};
};

}  // namespace kvslice
