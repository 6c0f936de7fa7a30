// `Int4Stream` copies a work item's tiles of codes, and then its recent tokens, to shared memory.
#pragma once

#include "attention/narrow/memory.cuh"
#include "ptx/async_copy.cuh"

namespace kvslice {

// A stage holds 32 KB of codes with their centres and scales, or 32 KB of recent tokens.
template <int kSize>
constexpr int kStageTiles = kStageBytes / (kInt4Tokens * kSize);
constexpr int kInt4StageBytes = kStageTiles<64> * Int4Tile{64}.bytes();

// With long heads, the queries' remainders do not fit in the registers.
template <int kSize>
constexpr bool kStoresRemainders = kSize == kLongestWholeHead;

// Hopper has room for a third stage, but that was up to 10% slower on an H200.
template <int kSize>
struct Int4Memory : StagedMemory<2, kInt4StageBytes> {
  int blocks[kWarpgroup];  // Each thread copies from this block next.
  alignas(kVectorBytes) Fragment remainders[kStoresRemainders<kSize> ? kSize / 32 : 1][kWarpgroup];
};
static_assert(sizeof(Int4Memory<kLongestWholeHead>) <= 99 * 1024, "sm_86 gives no more");

// A thread block is one warpgroup.
template <int kSize>
struct Int4Group {
  int kv_head;

  __device__ static Int4Memory<kSize>& memory() {
    return *reinterpret_cast<Int4Memory<kSize>*>(dynamic_shared_memory());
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
  __device__ Int4Stream(const AttentionArgs& args, const RecentCache& recent,
                        Int4Group<kSize> group, int count)
      : args_(args), recent_(recent), group_(group), items_(count) {
    look_up();
    commit_copies();
    await_copies<0>();
  }

  // Starts to copy the next stage, if there is one. Wait for these copies before the next call.
  __device__ void fetch(int buffer) {
    const uint32_t to = shared_address(group_.memory().stages[buffer]);
    const Source source = next_;
    const int block = group_.memory().blocks[thread_index()];
    look_up();
    if (source.rows >= kInt4Tokens) {
      copy_codes(to, source, checked(args_.blocks, block));
    } else if (source.rows != kNothing) {
      copy_recent(to, source, source.rows ? checked(recent_.blocks, block) : -1);
    }
    commit_copies();
  }

 private:
  static constexpr int kTeam = kWarpgroup / kStageTiles<kSize>;
  static constexpr int kNothing = -1, kSharedTile = kInt4Tokens + 1;

  // This describes a thread's copy within its block. `rows` is at most 16 for recent tokens.
  struct Source {
    int rows;
    uint32_t slot;
  };

  __device__ static uint32_t team() { return thread_index() / kTeam; }

  // Finds what this thread copies next. Its block's number goes to shared memory, because the
  // compiler would wait for a load into a register at the start of the mainloop.
  __device__ void look_up() {
    next_.rows = kNothing;
    if (item_ < items_) {
      const WorkItem item = group_.memory().items[item_];
      const Int4Stages<kSize> stages(item);
      const auto find = [&](const BlockTable& table, const Divider& block_size, int key) {
        const Division place = divide(key, block_size);
        next_.slot = place.remainder;
        copy_word_async(shared_address(group_.memory().blocks + thread_index()),
                        address(table, item.request, place.quotient), next_.rows > 0);
      };
      if (stage_ < stages.of_codes) {
        const int key = stages.code_key(item, stage_) + team() * kInt4Tokens;
        const bool is_read_again = is_shared(item) || args_.shape.max_query_len > item.tokens;
        if (key < stages.boundary) next_.rows = is_read_again ? kSharedTile : kInt4Tokens;
        find(args_.table, args_.block_size, min(key, item.end - 1));
      } else {
        const int key = stages.recent_key(stage_ - stages.of_codes) + team() * kMmaKeys;
        next_.rows = min(max(item.end - key, 0), kMmaKeys);
        find(recent_.table, recent_.block_size, min(key, item.end - 1));
      }
      if (++stage_ == stages.of_codes + stages.of_recent) ++item_, stage_ = 0;
    }
  }

  __device__ void copy_codes(uint32_t to, Source source, int block) const {
    constexpr Int4Tile kTile{kSize};
    constexpr int kRowVectors = kSize / kVectorBytes, kPassRows = kTeam / kRowVectors;
    constexpr int kPassBytes = kTeam * kVectorBytes;
    const uint32_t own = thread_index() % kTeam;
    const uint64_t policy = l2_policy(/*is_read_once=*/source.rows != kSharedTile);
    const char* const from = address(args_.key, max(block, 0), 0, group_.kv_head) +
                             source.slot / kInt4Tokens * kTile.bytes() + own * kVectorBytes;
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
  __device__ void copy_recent(uint32_t to, Source source, int block) const {
    using Stage = Swizzled<Int4Stages<kSize>::kRecentKeys>;
    const int rows = block < 0 ? 0 : source.rows;
    const uint32_t vector = thread_index() % kTeam;
    const PagedCache& cache = vector < kTeam / 2 ? recent_.key : recent_.value;
    const char* const from = address(cache, max(block, 0), rows ? source.slot : 0, group_.kv_head) +
                             vector % (kTeam / 2) * kVectorBytes;
    to += Stage::offset(team() * kMmaKeys, vector);
#pragma unroll
    for (int row = 0; row < kMmaKeys; ++row) {
      copy_async(Stage::below(to, row), from + uint64_t(row) * cache.slot, row < rows);
    }
  }

  const AttentionArgs& args_;
  const RecentCache& recent_;
  const Int4Group<kSize> group_;
  const int items_;
  int item_ = 0, stage_ = 0;  // This stage is looked up next.
  Source next_ = {};
};

}  // namespace kvslice
