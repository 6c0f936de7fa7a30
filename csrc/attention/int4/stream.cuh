// `Int4Stream` copies a work item's tiles of codes, and then its recent tokens, to shared memory.
#pragma once

#include "attention/narrow/memory.cuh"
#include "ptx/async_copy.cuh"

namespace kvslice {

// A stage holds 32 KB of codes with their centres and scales, or 32 KB of recent tokens.
template <int kSize>
constexpr int kStageTiles = kStageBytes / (kInt4Tokens * kSize);
constexpr int kInt4StageBytes = kStageTiles<64> * Int4Tile{64}.bytes();

// Only Hopper has the shared memory for three stages.
template <bool kIsHopper>
using Int4Memory = StagedMemory<kIsHopper ? 3 : 2, kInt4StageBytes>;
constexpr int kInt4Buffers = sizeof(Int4Memory<kHasWgmma>::stages) / kInt4StageBytes;

// A thread block is one warpgroup.
struct Int4Group {
  int kv_head;

  __device__ Int4Memory<kHasWgmma>& memory() const {
    return *reinterpret_cast<Int4Memory<kHasWgmma>*>(dynamic_shared_memory());
  }
  __device__ void sync() const { __syncthreads(); }
};

template <int kSize, class Half = __half>
using RecentTraits = KernelTraits<Half, kSize>;

// This addresses a tile's codes in shared memory, as `Swizzled` does, but in rows of any length.
template <int kSize>
struct CodeRows : Swizzled<1> {
  static constexpr int kRowBytes = kSize;

  __device__ static uint32_t offset(uint32_t row, uint32_t vector) {
    return row * kSize + (vector ^ (kSize < kLineBytes ? row / 2 % 4 : row % 8)) * kVectorBytes;
  }
};

// This divides an item's keys into stages. Those of the codes come first.
template <int kSize>
struct Int4Stages {
  static constexpr int kCodeKeys = kStageTiles<kSize> * kInt4Tokens;
  static constexpr int kRecentKeys = kStageKeys<RecentTraits<kSize>>;

  int boundary, of_codes, of_recent;

  __device__ explicit Int4Stages(const WorkItem& item)
      : boundary(is_shared(item) ? item.end : min(max(item.boundary, item.begin), item.end)),
        of_codes(uint32_t(boundary - item.begin + kCodeKeys - 1) / kCodeKeys),
        of_recent(uint32_t(item.end - boundary + kRecentKeys - 1) / kRecentKeys) {}

  __device__ int code_key(const WorkItem& item, int stage) const {
    const int shifted = stage + (is_shared(item) ? uint32_t(item.start_offset) / kCodeKeys : 0);
    return item.begin + (shifted < of_codes ? shifted : shifted - of_codes) * kCodeKeys;
  }
  __device__ int recent_key(int stage) const { return boundary + stage * kRecentKeys; }
};

// The copies run ahead of the computation, even across the boundary between two items. In each
// stage, a team of threads copies either one tile of codes or one run of 16 recent tokens.
template <int kSize>
class Int4Stream {
 public:
  // The stream covers the first `count` items in shared memory.
  __device__ Int4Stream(const AttentionArgs& args, const RecentCache& recent, Int4Group group,
                        int count)
      : args_(args), recent_(recent), group_(group), items_(count) {
    look_up();
  }

  // Starts to copy the next stage, if there is one, and always commits one cp.async group.
  __device__ void fetch(int buffer) {
    const uint32_t to = shared_address(group_.memory().stages[buffer]);
    if (rows_ >= kInt4Tokens) {
      copy_codes(to);
    } else if (rows_ != kNothing) {
      copy_recent(to);
    }
    commit_copies();
    look_up();
  }

 private:
  static constexpr int kTeam = kWarpgroup / kStageTiles<kSize>;
  static constexpr int kNothing = -1, kSharedTile = kInt4Tokens + 1;

  __device__ static uint32_t team() { return thread_index() / kTeam; }

  // Issues the load of the block that this thread copies from next, and does not wait for it.
  __device__ void look_up() {
    rows_ = kNothing;
    if (item_ == items_) return;
    const WorkItem& item = group_.memory().items[item_];
    const Int4Stages<kSize> stages(item);
    const bool is_codes = stage_ < stages.of_codes;
    int key;
    if (is_codes) {
      key = stages.code_key(item, stage_) + team() * kInt4Tokens;
      const bool is_read_again = is_shared(item) || args_.shape.max_query_len > item.tokens;
      if (key < stages.boundary) rows_ = is_read_again ? kSharedTile : kInt4Tokens;
    } else {
      key = stages.recent_key(stage_ - stages.of_codes) + team() * kMmaKeys;
      rows_ = min(max(item.end - key, 0), kMmaKeys);
    }
    if (++stage_ == stages.of_codes + stages.of_recent) ++item_, stage_ = 0;
    if (rows_ <= 0) return;
    const Division place = divide(key, is_codes ? args_.block_size : recent_.block_size);
    slot_ = place.remainder;
    block_ = entry(is_codes ? args_.table : recent_.table, item.request, place.quotient);
  }

  __device__ void copy_codes(uint32_t to) const {
    constexpr Int4Tile kTile{kSize};
    constexpr int kRowVectors = kSize / kVectorBytes, kPassRows = kTeam / kRowVectors;
    constexpr int kPassBytes = kTeam * kVectorBytes;
    const int block = checked(args_.blocks, block_);
    const uint32_t own = thread_index() % kTeam;
    const uint64_t policy = l2_policy(/*is_read_once=*/rows_ != kSharedTile);
    const char* const from = address(args_.key, max(block, 0), 0, group_.kv_head) +
                             slot_ / kInt4Tokens * kTile.bytes() + own * kVectorBytes;
    to += team() * kTile.bytes();
    // The swizzle repeats after 8 rows, which are two passes.
    const auto place = [&](int pass) {
      return to + CodeRows<kSize>::offset(pass * kPassRows + own / kRowVectors, own % kRowVectors);
    };
    const uint32_t places[] = {place(0), place(1)};
#pragma unroll
    for (int pass = 0; pass < kInt4Tokens / kPassRows; ++pass) {
      copy_async_with(places[pass % 2] + pass / 2 * 2 * kPassBytes, from + pass * kPassBytes,
                      block >= 0, policy);
    }
#pragma unroll
    for (int done = kTile.center(); done < kTile.bytes(); done += kPassBytes) {
      if (done + own * kVectorBytes >= kTile.bytes()) break;
      copy_async_with(to + done + own * kVectorBytes, from + done, block >= 0, policy);
    }
  }

  // Rows past the item's end become zeros, because the cache may hold NaN there.
  __device__ void copy_recent(uint32_t to) const {
    using Stage = Swizzled<Int4Stages<kSize>::kRecentKeys>;
    const int block = rows_ ? checked(recent_.blocks, block_) : -1, rows = block < 0 ? 0 : rows_;
    const uint32_t vector = thread_index() % kTeam;
    const PagedCache& cache = vector < kTeam / 2 ? recent_.key : recent_.value;
    const char* const from = address(cache, max(block, 0), rows ? slot_ : 0, group_.kv_head) +
                             vector % (kTeam / 2) * kVectorBytes;
    to += Stage::offset(team() * kMmaKeys, vector);
#pragma unroll
    for (int row = 0; row < kMmaKeys; ++row) {
      copy_async(Stage::below(to, row), from + uint64_t(row) * cache.slot, row < rows);
    }
  }

  const AttentionArgs& args_;
  const RecentCache& recent_;
  const Int4Group group_;
  const int items_;
  int item_ = 0, stage_ = 0;  // This stage is looked up next.
  // These describe this thread's next copy. `rows_` is at most 16 for a run of recent tokens.
  int block_ = 0, rows_;
  uint32_t slot_ = 0;
};

}  // namespace kvslice
