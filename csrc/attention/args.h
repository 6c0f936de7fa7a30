// This file defines the plan of a step's attention, and the arguments of the planner and of the
// attention kernels. docs/design.md explains the design.
//
// A row is one query head of one token. A work item is one split of a split-KV tile: some rows and
// a range of keys. Narrow items have few rows and use mma.sync. Wide items have many rows and use
// wgmma, which needs Hopper.
#pragma once

#include "common/args.h"

namespace kvslice {

constexpr int kMaxRequests = 2048, kMaxTokens = 1 << 17;
constexpr int kMaxGroup = 32;         // At most this many query heads share a KV head.
constexpr int kMaxSoftcap = 1000;     // The error of a capped logit grows with the cap.
constexpr int kMaxPartitions = 1024;  // This bounds a plan's size on any GPU.
constexpr int kMaxLength = 1 << 26;   // This keeps the arithmetic on keys within 32 bits.
// One mma covers this many keys. It divides the block size, so those keys lie in one block.
constexpr int kMmaKeys = 16;

// A sliding window of up to this many keys is short. See `keeps_tiles_whole`.
constexpr int kShortWindow = 256;

constexpr float kLog2E = 1.44269504088896341f;

// A work item has at most this many rows for each KV head.
constexpr int kMaxItemRows = 128;

// A warp has too few registers for the accumulators of a longer head, so the warps then split the
// value dimensions, and a work item has only `kMaxLongHeadRows` rows.
constexpr int kLongestWholeHead = 256, kMaxLongHeadRows = 16;

// A work item has some query tokens and a range of keys, and is computed once for each KV head.
// vllm_kvslice/ops/plan.py reads this struct, `Member` and `PlanHeader`.
struct alignas(kVectorBytes) WorkItem {
  int request;               // This row of the block table holds the keys.
  int begin, end;            // The item covers the keys in [begin, end).
  int first_member, tokens;  // The tokens are members[first_member:][:tokens].
  int first_token;           // This is -1 if the keys are shared, and then no mask applies.
  int first_limit;           // Token i of the item sees no key from first_limit + i on.
  int split;                 // This counts the earlier work items of the same tile.
  union {
    int start_offset;  // Reading starts at begin + start_offset, and wraps around.
    // Unshared items on kvslice_int4 start at `begin`, and have this instead. The keys from here on
    // are in the recent cache.
    int boundary;
  };
  int next, stop;  // A partition's first item lists the others as items[next:stop].
  // On kvslice_int4, the keys from here on are the step's own, and the recent cache need not hold
  // them. This is kMaxLength if it does hold them.
  int context = kMaxLength;
};

// A member is one token of a tile. Split i writes the token's partial result to row `partial` + i
// of the workspace. If `partial` is -1, the token has no other work item, and is written straight
// to the output.
struct alignas(8) Member {
  int token, partial;
};

// The combine kernel adds up `count` adjacent partial results for this token. If there are none,
// the token's output is zero.
struct alignas(kVectorBytes) Combination {
  int token, partial, count;
};

struct alignas(kVectorBytes) PlanHeader {
  int combinations, longest_combination;
  int partitions, first_items;
  int members_offset;  // This counts int32s from the header.
};

// A plan depends on these sizes, all of which the host knows.
struct StepShape {
  int requests, tokens, max_query_len;
  int query_heads, kv_heads, head_size, block_size;
  int token_bytes;  // One head's key and value take this many bytes in the cache.
  int window;       // This is kMaxLength if there is no sliding window.
  bool share;
  bool is_16_bit, is_fp8, is_compact;  // The cache format's codec sets at most one of these.

  __host__ __device__ bool is_int4() const { return !(is_16_bit || is_fp8 || is_compact); }
  // Under a short window, splitting or sharing a tile's keys would save less time than the combine
  // kernel takes, so neither is done and that kernel is not launched.
  __host__ __device__ bool keeps_tiles_whole() const { return window <= kShortWindow; }
  // Returns how many rows of the longest query read each key.
  __host__ __device__ int query_rows() const { return max_query_len * (query_heads / kv_heads); }
};

// This struct points to the arrays in a plan's buffer, and holds their bounds.
struct Plan {
  PlanHeader* header;
  WorkItem* items;  // This holds the first item of each partition, pair and tile.
  Combination* combinations;
  Member* members;
  WorkItem* tiles;  // This and the next three are the planner's scratch.
  int64_t* tile_starts;
  int *tile_splits, *token_partials;
  // A partition is one warpgroup for each KV head, and runs narrow items. An SM holds
  // `sm_partitions` of them. If there are pairs, those lie in one thread block, whose first two
  // warpgroups run wide items together as a pair.
  int partitions, sm_partitions, pairs;
  int max_shared_members, max_partials;
  int64_t ints;  // The buffer holds this many int32s.

  __host__ __device__ int first_items() const { return partitions + pairs; }
  int pair_blocks(int kv_heads) const {
    return (partitions * kv_heads + sm_partitions - 1) / sm_partitions;
  }
};

struct PlanArgs {
  StepShape shape;
  Plan plan;
  BlockTable table;
  Indices lengths, query_starts;
  int64_t* key_counts;  // If this is not null, it accumulates the keys attended to and read.
  // Only kvslice_int4 has these. They describe the cache of its recent tokens.
  BlockTable recent_table;
  int recent_block_size, recent_tokens;
};

// This describes the attention sinks, a [heads] tensor of any floating-point type.
struct Sinks {
  const void* data;
  int64_t head;
  Dtype dtype;
};

struct AttentionArgs {
  StepShape shape;
  Plan plan;
  BlockTable table;
  Indices blocks;  // Only its limit and its fault record are used.
  Rows query, out;
  PagedCache key, value;
  Scale query_scale, key_scale, value_scale;  // A scale without data means 1.
  Sinks sinks;
  Lse lse;
  float* workspace;
  Divider block_size, group, kv_heads;
  float scale, softcap;  // See `set_scale`.
  Dtype dtype;           // This is the type of `out`, and of a 16-bit query or cache.
  bool query_is_fp8;
  CacheFormat format;

  // The kernel's softmax uses exp2, so log2(e) is folded into the scale. With a soft cap, the
  // scaled score is instead the base-2 exponent of e^2x, from which the kernel computes tanh(x).
  void set_scale(double softmax_scale, double cap) {
    scale = softmax_scale * kLog2E * (cap > 0 ? 2 / cap : 1), softcap = cap * kLog2E;
  }
};

// Places a plan's arrays in `buffer`. The layout is the same on every GPU, so that torch.compile
// can infer the buffer's size. `buffer_ints` in vllm_kvslice/ops/plan.py must agree with it.
Plan lay_out_plan(const StepShape& shape, int32_t* buffer);

// Returns whether the current device runs wide items.
bool has_wgmma();

// Sets the plan's partitions, pairs and partial results for the current device.
void fit_to_device(Plan& plan, const StepShape& shape);

// Returns how many floats `AttentionArgs::workspace` must hold. They need no initial value.
int64_t workspace_floats(const StepShape& shape, const Plan& plan);

void launch_plan(const PlanArgs& args, cudaStream_t stream);
// Only kvslice_int4 reads `recent`.
void launch_attention(const AttentionArgs& args, const RecentCache& recent, cudaStream_t stream);

}  // namespace kvslice
