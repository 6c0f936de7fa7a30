// `Int4Stream` copies a work item's tiles of codes, and then its recent tokens, to shared memory.
#pragma once

#include "attention/int4/memory.cuh"
#include "attention/keys.cuh"
#include "ptx/async_copy.cuh"

namespace kvslice {

// This divides an item's keys into stages. Those of the codes come first.
template <int kSize>
struct Int4Stages {
  static constexpr int kCodeKeys = kStageTiles<kSize> * kInt4Tokens;
  static constexpr int kRecentKeys = kStageKeys<RecentTraits<kSize>>;

  int boundary, of_codes, of_recent;

  __device__ explicit Int4Stages(const WorkItem& item)
      : boundary(boundary_of(item)),
        of_codes(uint32_t(boundary - item.begin + kCodeKeys - 1) / kCodeKeys),
        of_recent(uint32_t(item.end - boundary + kRecentKeys - 1) / kRecentKeys) {}

  __device__ int count() const { return of_codes + of_recent; }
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
  }

  // Starts to copy the next stage, if there is one.
  __device__ void fetch(int buffer) {
    const int lane = stage_ % kStagesAtOnce * kWarpTeams + team() % kWarpTeams;
    const int block = __shfl_sync(kAllLanes, block_, lane);
    const uint32_t place = __shfl_sync(kAllLanes, place_, lane);
    // The tables' loads are issued first, or they would queue behind the copies.
    if (++stage_ % kStagesAtOnce == 0) look_up();
    const Source source{int(place % 256), place / 256 * kMmaKeys};
    char* const stage = group_.memory().stages[buffer];
    // The votes show the compiler that the branches and the policy are the same for the whole warp.
    if (__any_sync(kAllLanes, source.rows <= kMmaKeys)) {
      copy_recent(shared_address(stage), source, source.rows ? checked(recent_.blocks, block) : -1);
    } else if (__any_sync(kAllLanes, source.rows != kNothing)) {
      const bool is_read_again = __any_sync(kAllLanes, source.rows == kSharedTile);
      copy_codes({stage}, source, source.rows != kNothing ? checked(args_.blocks, block) : -1,
                 l2_policy(!is_read_again));
    }
    commit_copies();
  }

 private:
  static constexpr int kTeam = kWarpgroup / kStageTiles<kSize>;
  // A warp's lanes hold the sources of its teams' upcoming stages.
  static constexpr int kWarpTeams = std::max(kWarp / kTeam, 1);
  static constexpr uint32_t kStagesAtOnce = kWarp / kWarpTeams;
  static constexpr int kSharedTile = kInt4Tokens + 1, kNothing = 255;

  // This describes a team's copy within its block. `rows` is at most 16 for recent tokens.
  struct Source {
    int rows;
    uint32_t slot;
  };

  __device__ static uint32_t team() { return thread_index() / kTeam; }

  // This issues the load of `block_`, and does not wait for it.
  __device__ void look_up() {
    const WorkItem* items = group_.memory().items;
    const int lane = thread_index() % kWarp, stage = stage_ + lane / kWarpTeams;
    const int own_team = team() / kWarpTeams * kWarpTeams + lane % kWarpTeams;
    const StagePlace place(lane < items_ ? Int4Stages<kSize>(items[lane]).count() : 0, stage);
    place_ = kNothing;
    if (stage >= place.total) return;
    const WorkItem& item = items[place.item];
    const Int4Stages<kSize> stages(item);
    const auto find = [&](const BlockTable& table, const Divider& block_size, int key, int rows) {
      const auto [column, slot] = divide(min(key, item.end - 1), block_size);
      block_ = entry(table, item.request, column), place_ = slot / kMmaKeys * 256 + rows;
    };
    if (const int i = stage - place.first_stage; i < stages.of_codes) {
      const int key = stages.code_key(item, i) + own_team * kInt4Tokens;
      const bool is_read_again = is_shared(item) || args_.shape.max_query_len > item.tokens;
      if (key >= stages.boundary) return;
      find(args_.table, args_.block_size, key, is_read_again ? kSharedTile : kInt4Tokens);
    } else {
      const int key = stages.recent_key(i - stages.of_codes) + own_team * kMmaKeys;
      find(recent_.table, recent_.block_size, key, min(max(item.end - key, 0), kMmaKeys));
    }
  }

  __device__ void copy_codes(Int4Stage<kSize> stage, Source source, int block,
                             uint64_t policy) const {
    constexpr Int4Tile kTile{kSize};
    constexpr int kRowVectors = kSize / kVectorBytes, kPassRows = kTeam / kRowVectors;
    constexpr int kPassBytes = kTeam * kVectorBytes;
    const uint32_t own = thread_index() % kTeam;
    const char* const from = address(args_.key, max(block, 0), 0, group_.kv_head) +
                             source.slot / kInt4Tokens * kTile.bytes() + own * kVectorBytes;
    using Rows = CodeRows<kSize>;
    // The swizzle repeats after 8 rows, which are two passes.
    const auto place = [&](int pass) {
      return stage.codes(team()) +
             Rows::offset(pass * kPassRows + own / kRowVectors, own % kRowVectors);
    };
    const uint32_t places[] = {place(0), place(1)};
#pragma unroll
    for (int pass = 0; pass < kInt4Tokens / kPassRows; ++pass) {
      copy_async_with(places[pass % 2] + pass / 2 * 8 * Rows::kRowBytes, from + pass * kPassBytes,
                      block >= 0, policy);
    }
    const uint32_t to = shared_address(stage.center(team())) - kTile.center();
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
  uint32_t stage_ = 0;  // This stage is copied next.
  int block_ = 0;
  uint32_t place_;  // The low byte holds a `Source`'s rows, and the rest its slot over 16.
};

}  // namespace kvslice
