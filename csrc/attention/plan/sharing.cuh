// This search finds the prefixes that requests share, and lists tiles for those worth sharing.
//
// The prefixes form a forest, and each round descends one level of it. Requests that were in one
// group, and hold the same block in the next column of the block table, form a new group. Its first
// request is its leader. Every other member is compared with the leader, entry by entry, and the
// group shares the run of columns in which all agree. So nothing is assumed about the table, and a
// round takes time in proportion to the table's size.
#pragma once

#include <climits>

#include "attention/plan/common.cuh"

namespace kvslice {

struct Forest {
  static constexpr int kBuckets = 2 * kMaxRequests, kNone = -1;

  // These arrays are indexed by request.
  int column[kMaxRequests];   // This is the next column to compare, or kNone to stop sharing.
  int covered[kMaxRequests];  // Shared tiles cover the columns from `first_column` up to here.
  // These identify the request's previous group and its current one. A group is named by its
  // leader. In the first round, `parent` holds the request's first column instead.
  int parent[kMaxRequests], leader[kMaxRequests];
  int rank[kMaxRequests];  // This counts the tokens of the group's earlier members.
  union {
    int block[kMaxRequests];  // This is the block table's entry in `column`.
    int match[kMaxRequests];  // The request first differs from its leader in this column.
  };

  // These arrays are indexed by a group's leader.
  int end[kMaxRequests];  // This is the first column in which any member differs.
  int tokens[kMaxRequests];
  int16_t members[kMaxRequests];
  int staying[kMaxRequests];  // This counts the members that agree with the leader beyond `end`.
  union {
    int buckets[kBuckets];  // This hash table maps a parent and a block to a leader.
    struct {
      int tile, member;
    } first[kMaxRequests];  // `tile` is kNone if the group's run is not shared.
  };
};
static_assert(sizeof(Forest) <= 96 * 1024, "sm_86 gives a thread block little more");

__device__ inline Forest& forest() { return *reinterpret_cast<Forest*>(dynamic_shared_memory()); }

class SharingSearch {
 public:
  __device__ SharingSearch(const PlanArgs& args, Tiles& tiles) : args_(args), tiles_(tiles) {}

  __device__ void run() {
    for_each(0, shape_.requests, [&](int r) {
      const Request request(args_, r);
      f_.column[r] = f_.covered[r] = f_.parent[r] = request.first_column(shape_);
      if (costs_.tiles(request.tokens) > kMaxTiles) f_.column[r] = kNone;
    });
#pragma unroll 1
    for (int round = 1; round <= kMaxRounds && form_groups(); ++round) {
      compare_with_leaders();
#pragma unroll 1
      while (true) {
        count_members();
        if (list_groups(round == kMaxRounds)) break;
        trim_groups();
      }
      join_groups();
    }
  }

 private:
  static constexpr int kNone = Forest::kNone;
  static constexpr int kMargin = 2;  // Sharing must save this many times its overhead.
  // A request with more tiles than this fills them by itself, so sharing would save no arithmetic.
  static constexpr int kMaxTiles = 4;

  __device__ int table(int request, int column) const {
    return entry(args_.table, request, column);
  }

  __device__ bool is_active(int r) const { return f_.column[r] != kNone; }

  // Returns whether any group has more than one member.
  __device__ bool form_groups() {
    for (int i = threadIdx.x; i < Forest::kBuckets; i += blockDim.x) f_.buckets[i] = kNone;
    for_each(0, shape_.requests, [&](int r) {
      f_.end[r] = INT_MAX, f_.members[r] = f_.tokens[r] = f_.staying[r] = 0;
      if (f_.column[r] >= Request(args_, r).stop_column(args_)) f_.column[r] = kNone;
      if (is_active(r)) f_.block[r] = table(r, f_.column[r]);
    });
    for_each(0, shape_.requests, [&](int r) {
      if (is_active(r)) f_.leader[r] = insert(r);
    });
    bool has_follower = false;
    for_each(0, shape_.requests, [&](int r) {
      if (!is_active(r)) return;
      f_.leader[r] = f_.buckets[f_.leader[r]];
      has_follower |= f_.leader[r] != r;
    });
    return __syncthreads_or(has_follower);
  }

  // Returns the bucket of the request's group, which ends up holding its first member.
  __device__ int insert(int r) {
    const uint32_t hash = (f_.block[r] + f_.parent[r] * 0x85ebca6bu) * 0x9e3779b1u;
    for (int i = __umulhi(hash, Forest::kBuckets);; i = (i + 1) % Forest::kBuckets) {
      const int other = atomicCAS(f_.buckets + i, kNone, r);
      if (other == kNone) return i;
      if (f_.block[other] == f_.block[r] && f_.parent[other] == f_.parent[r]) {
        atomicMin(f_.buckets + i, r);
        return i;
      }
    }
  }

  __device__ void compare_with_leaders() {
    constexpr int kLoadsInFlight = 4;
    const int lane = threadIdx.x % kWarp;
#pragma unroll 1
    for (int r = threadIdx.x / kWarp; r < shape_.requests; r += blockDim.x / kWarp) {
      if (!is_active(r) || f_.leader[r] == r) continue;
      const int leader = f_.leader[r];
      int match =
          min(Request(args_, r).stop_column(args_), Request(args_, leader).stop_column(args_));
#pragma unroll 1
      for (int done = f_.column[r] + 1; done < match; done += kLoadsInFlight * kWarp) {
        int first = match;
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; ++i) {
          const int column = min(done + i * kWarp + lane, match - 1);
          if (table(r, column) != table(leader, column)) first = min(first, column);
        }
        match = __reduce_min_sync(kAllLanes, first);
      }
      if (lane == 0) f_.match[r] = match, atomicMin(f_.end + leader, match);
    }
    __syncthreads();
  }

  // Counts each group's members and tokens, and gives each member its rank. One warp takes the
  // requests in order, so that the same step always gets the same plan.
  __device__ void count_members() {
    for_each(0, shape_.requests, [&](int r) {
      if (!is_active(r)) return;
      const int leader = f_.leader[r];
      f_.rank[r] = Request(args_, r).tokens;
      if (leader != r && f_.match[r] > f_.end[leader]) atomicAdd(f_.staying + leader, 1);
    });
#pragma unroll 1
    for (int done = 0; done < shape_.requests && threadIdx.x < kWarp; done += kWarp) {
      const int r = done + threadIdx.x;
      const bool counts = r < shape_.requests && is_active(r);
      const int leader = counts ? f_.leader[r] : kNone, tokens = counts ? f_.rank[r] : 0;
      const unsigned peers = __match_any_sync(kAllLanes, leader);
      int rank = counts ? f_.tokens[leader] : 0;
#pragma unroll 1
      for (int bit = 1; __any_sync(kAllLanes, bit <= tokens); bit *= 2) {
        const unsigned lanes = __ballot_sync(kAllLanes, tokens & bit) & peers;
        rank += bit * __popc(lanes & ((1u << threadIdx.x) - 1));
      }
      __syncwarp();
      if (counts) f_.rank[r] = rank;
      if (counts && peers >> threadIdx.x == 1) {
        f_.tokens[leader] = rank + tokens, f_.members[leader] += __popc(peers);
      }
      __syncwarp();
    }
    __syncthreads();
  }

  __device__ int keys_of(int leader) const {
    return (f_.end[leader] - f_.covered[leader]) * shape_.block_size;
  }

  // Returns whether sharing a group's run saves enough. If not, its keys are added to the runs of
  // the groups below it, and may be shared there.
  __device__ bool is_worth_sharing(int leader, bool is_last_round) const {
    const int members = f_.members[leader], tokens = f_.tokens[leader];
    if (members < 2) return false;
    const int tiles = costs_.tiles(tokens), tile_tokens = costs_.tile_tokens(tokens);
    const int unshared = costs_.chunks(tokens / members);
    int saved = members * unshared - costs_.chunks(tokens);
    if (f_.staying[leader] && !is_last_round) {  // These members can share the keys a level down.
      saved = min(saved, (members - 1 - f_.staying[leader]) * unshared);
    }
    const int item = costs_.is_wide(tile_tokens) ? costs_.wide_item() : costs_.narrow_item(false);
    int overhead = tiles * item + 2 * tokens * costs_.partial();
    // Under a window, each member also needs an item for its keys before the shared ones.
    if (shape_.window < kMaxLength)
      overhead += members * costs_.narrow_item(false) * shape_.head_size / 128;
    return int64_t{saved} * keys_of(leader) / kChunkKeys > kMargin * overhead;
  }

  __device__ bool is_listed(int leader) const { return f_.first[leader].tile != kNone; }

  // Returns how many more tokens may join a shared tile.
  __device__ int room() const { return args_.plan.max_shared_members - tiles_.members; }

  // Reserves tiles and members for each group that is worth sharing. Returns whether all of them
  // fit.
  __device__ bool list_groups(bool is_last_round) {
    const auto size_of = [&](int r) {
      return is_worth_sharing(r, is_last_round) ? pair_of(costs_.tiles(f_.tokens[r]), f_.tokens[r])
                                                : 0;
    };
    const int64_t total = prefix_sum(shape_.requests, size_of, [&](int r, int64_t before) {
      f_.first[r] = {size_of(r) ? tiles_.count + low_of(before) : kNone,
                     tiles_.members + high_of(before)};
    });
    if (high_of(total) > room()) return false;
    tiles_.add_level(low_of(total), high_of(total));
    return true;
  }

  // Removes requests from the listed groups until the rest fit. A longer run saves more for each
  // token, so the shortest runs are removed first. Among runs of equal length, the last requests
  // are removed first.
  __device__ void trim_groups() {
    // Bisect for `cutoff`, the length of the longest runs that do not all fit.
    int below = 0, cutoff = kMaxLength, left = room();
#pragma unroll 1
    while (cutoff - below > 1) {
      const int middle = (below + cutoff) / 2;
      const int longer = prefix_sum(
          shape_.requests,
          [&](int r) { return is_listed(r) && keys_of(r) > middle ? f_.tokens[r] : 0; },
          [](int, int64_t) {});
      if (longer > room()) {
        below = middle;
      } else {
        cutoff = middle, left = room() - longer;
      }
    }
    prefix_sum(
        shape_.requests,
        [&](int r) { return is_listed(r) && keys_of(r) == cutoff ? f_.tokens[r] : 0; },
        [&](int r, int64_t before) { f_.first[r].member = before; });
    for_each(0, shape_.requests, [&](int r) {
      f_.members[r] = f_.tokens[r] = f_.staying[r] = 0;
      if (!is_active(r) || !is_listed(f_.leader[r])) return;
      const int keys = keys_of(f_.leader[r]);
      const int stop = f_.first[f_.leader[r]].member + f_.rank[r] + Request(args_, r).tokens;
      if (keys < cutoff || (keys == cutoff && stop > left)) f_.column[r] = kNone;
    });
  }

  __device__ void join_groups() {
    for_each_token(args_, [&](int r, const Request& request, int i) {
      if (is_active(r) && is_listed(f_.leader[r])) join(r, request.first_token + i, f_.rank[r] + i);
    });
    for_each(0, shape_.requests, [&](int r) {
      if (!is_active(r)) return;
      const int leader = f_.leader[r];
      if (is_listed(leader)) {
        if (r != leader) tiles_.keys_saved += (f_.end[leader] - f_.covered[r]) * shape_.block_size;
        f_.covered[r] = f_.end[leader];
      }
      f_.column[r] = f_.members[leader] > 1 ? f_.end[leader] : kNone;
      f_.parent[r] = leader;
    });
  }

  // Adds a request's token to its group's tiles. The first token of each tile also writes the tile.
  __device__ void join(int r, int token, int rank) {
    const int leader = f_.leader[r], tokens = f_.tokens[leader];
    const int tile_tokens = costs_.tile_tokens(tokens), member = f_.first[leader].member + rank;
    const int tile = f_.first[leader].tile + rank / tile_tokens;
    args_.plan.members[member] = {token, tile};
    if (rank % tile_tokens) return;
    const int begin = f_.covered[r] * shape_.block_size, end = f_.end[leader] * shape_.block_size;
    args_.plan.tiles[tile] = {leader, begin, end, member, min(tile_tokens, tokens - rank), -1, end};
  }

  const PlanArgs& args_;
  Tiles& tiles_;
  const StepShape& shape_ = args_.shape;
  const Costs costs_{args_.shape};
  Forest& f_ = forest();
};

}  // namespace kvslice
