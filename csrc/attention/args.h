// The plan of a step's attention, and the arguments of the kernels that write it and run it.
// docs/design.md explains the design.
#pragma once

#include "common/args.h"

namespace kvslice {

constexpr int kMaxRequests = 2048, kMaxTokens = 1 << 17;
constexpr int kMaxGroup = 32;         // The most query heads that share a KV head.
constexpr int kMaxSoftcap = 1000;     // The error of a capped logit grows with the cap.
constexpr int kMaxPartitions = 1024;  // This bounds a plan's size on any GPU.
constexpr int kMaxLength = 1 << 26;   // This keeps the arithmetic on keys within 32 bits.
// The keys of one mma. It divides the block size, so they lie in one block.
constexpr int kMmaKeys = 16;

constexpr float kLog2E = 1.44269504088896341f;

// A row is one query head of one token. A work item has at most this many rows for each KV head.
constexpr int kMaxItemRows = 128;

// A warp has too few registers for the accumulators of a longer head, so the warps then split the
// value dimensions, and a work item has only `kMaxLongHeadRows` rows.
constexpr int kLongestWholeHead = 256, kMaxLongHeadRows = 16;

// Some query tokens and a range of keys. It is computed once for each KV head.
// vllm_kvslice/ops/plan.py reads this struct, `Member` and `PlanHeader`.
struct alignas(kVectorBytes) WorkItem {
  int request;               // The row of the block table that holds the keys.
  int begin, end;            // The range of keys.
  int first_member, tokens;  // The tokens are members[first_member:][:tokens].
  int first_token;           // Or -1 for shared keys, which every token of the item sees whole.
  int first_limit;           // Token i of the item sees no key from first_limit + i on.
  int split;                 // How many work items of the same tile come before this one.
  int start_offset;          // The keys are read from begin + rotation on, and then from begin.
  int next, stop;            // In a partition's first item: its others are items[next:stop].
};

// A token's place in a tile. Split i writes its partial result to row `partial` + i of the
// workspace. If `partial` is -1, the token has no other work item, and goes straight to the output.
struct alignas(8) Member {
  int token, partial;
};

// A token whose result is the sum of `count` adjacent partial results. With none, it is zero.
struct alignas(kVectorBytes) Combination {
  int token, partial, count;
};

struct alignas(kVectorBytes) PlanHeader {
  int combinations, longest_combination;
  int first_items, members_offset;  // The offset counts int32s from the header.
};

// The sizes that a plan depends on. All are known to the host.
struct StepShape {
  int requests, tokens, max_query_len;
  int query_heads, kv_heads, head_size, block_size;
  int token_bytes;  // One head's key and value take this many bytes in the cache.
  int window;       // kMaxLength if there is none.
  bool share;
  CodecKind codec;

  __host__ __device__ bool is_16_bit() const { return codec == CodecKind::kCopy; }
  __host__ __device__ bool is_fp8() const { return codec == CodecKind::kFp8; }
  __host__ __device__ bool is_compact() const { return codec == CodecKind::kCompact; }
};

// The arrays in a plan's buffer, and their bounds.
struct Plan {
  PlanHeader* header;
  WorkItem* items;  // The first item of each partition, of each pair, and of each tile.
  Combination* combinations;
  Member* members;
  WorkItem* tiles;  // This and the next three are the planner's scratch.
  int64_t* tile_starts;
  int *tile_splits, *token_partials;
  // A partition is one warpgroup for each KV head, and runs narrow items. If there are pairs,
  // partitions 2i and 2i + 1 lie in one thread block, and run wide items together as pair i.
  int partitions, pairs;
  int max_shared_members, max_partials;
  int64_t ints;  // The size of the buffer.

  __host__ __device__ int first_items() const { return partitions + pairs; }
};

// An int32 [requests, columns] tensor of block numbers.
struct BlockTable {
  const int* data;
  int row, column;
};

// A [blocks, block size, heads, head size] tensor, with strides in bytes. In a compact cache,
// `slot` holds only within a tile.
struct PagedCache {
  const char* data;
  int64_t head;
  uint32_t block, slot;
};

struct PlanArgs {
  StepShape shape;
  Plan plan;
  BlockTable table;
  Indices lengths, query_starts;
  int64_t* key_counts;  // If not null, the keys attended to and read are added here.
};

// A [heads] tensor of any floating-point type.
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
  Scale query_scale, key_scale, value_scale;  // Each is 1 where it has no data.
  Sinks sinks;
  Lse lse;
  float* workspace;
  Divider block_size, group, kv_heads;
  float scale, softcap;  // See `set_scale`.
  Dtype dtype;           // Of `out`, and of the query and the caches where they have 16 bits.
  bool query_is_fp8;
  CacheFormat format;

  // The kernel scales a product to a power of two, or under a cap to the power of two that is e^2x
  // for the cap's tanh(x).
  void set_scale(double softmax_scale, double cap) {
    scale = softmax_scale * kLog2E * (cap > 0 ? 2 / cap : 1), softcap = cap * kLog2E;
  }
};

// Places a plan's arrays in `buffer`. The layout is the same on every GPU, so that torch.compile
// can infer the buffer's size. `buffer_ints` in vllm_kvslice/ops/plan.py must agree with it.
Plan lay_out_plan(const StepShape& shape, int32_t* buffer);

// Sets the plan's partitions, pairs and partial results for the current device.
void fit_to_device(Plan& plan, const StepShape& shape);

// How many floats `AttentionArgs::workspace` must hold. They need no initial value.
int64_t workspace_floats(const StepShape& shape, const Plan& plan);

void launch_plan(const PlanArgs& args, cudaStream_t stream);
void launch_attention(const AttentionArgs& args, cudaStream_t stream);

}  // namespace kvslice
