// The code in torch/ passes these structs to the launchers. Strides are in elements.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "formats/formats.h"

namespace kvslice {

enum class Dtype { kHalf, kBfloat16, kFloat };

// A 16-byte vector is the widest memory access. vLLM's paged layout calls its element count x.
constexpr int kVectorBytes = 16;

// This divides by a launch constant with a multiply and a shift. It is exact below 2^31.
struct Divider {
  uint32_t divisor, magic, shift = 0;

  Divider() : Divider(1) {}
  explicit Divider(uint32_t d) : divisor(d) {
    while ((uint64_t{1} << shift) < d) ++shift;
    magic = static_cast<uint32_t>((((uint64_t{1} << shift) - d) << 32) / d + 1);
  }
};

// This describes a [tokens, heads, head size] tensor.
struct Rows {
  void* data;
  int64_t token, head, dim;
};

// This describes every uncompressed layout. With x elements a vector, element d of slot n lies at
//   (d / x) * dim_hi + (d % x) * dim_lo + (n / x) * slot_hi + (n % x) * slot_lo
// within its block and head.
struct Cache {
  void* data;
  int64_t block, head, dim_hi, dim_lo, slot_hi, slot_lo;
};

constexpr int kTileTokens = 16;

// This gives the byte offsets within a compact cache's tile of 16 tokens. The keys' codes come
// first, then the values' codes, the keys' scales and the values' scales.
struct CompactTile {
  int head_size, value_bits;

  __host__ __device__ constexpr int values() const { return kTileTokens * head_size; }
  __host__ __device__ constexpr int scales() const { return values() + values() / 8 * value_bits; }
  __host__ __device__ constexpr int bytes() const { return scales() + kTileTokens * 2 * 4; }
};

constexpr int kInt4Tokens = 64;

// This gives the byte offsets within a tile of kvslice_int4. A row of codes for each token comes
// first, then the centre's high bytes and its low bytes, the keys' scales and the values' scales.
struct Int4Tile {
  int head_size;

  __host__ __device__ constexpr int center() const { return kInt4Tokens * head_size; }
  __host__ __device__ constexpr int center_low() const { return center() + head_size; }
  __host__ __device__ constexpr int scales() const { return center_low() + head_size; }
  __host__ __device__ constexpr int bytes() const { return scales() + kInt4Tokens * 2 * 2; }
};

// In a compact cache, each head of a block is a contiguous run of tiles. Strides are in bytes.
struct CompactCache {
  char* data;
  int64_t block, head;
  CompactTile tile;
};

struct Scale {
  const float* data;
  int64_t head;  // This stride is 0 if all heads share one value.
};

// A side holds the arguments for either the keys or the values of a write or a gather.
struct Side {
  Rows rows;
  Cache cache;
  Scale scale;
  int head_size;
};

// A kernel reports an out-of-range index in this record, which lies in host memory. The record is
// one vector, so the host never sees half of it.
struct alignas(kVectorBytes) Fault {
  int64_t index;
  int32_t limit, seen;
};

// This describes an int32 or int64 vector whose entries must lie in [0, limit).
struct Indices {
  const void* data;
  int64_t stride;
  bool is_int64, negative_is_padding;
  int limit;
  Fault* fault;
};

// This describes an int32 [requests, columns] tensor of block numbers.
struct BlockTable {
  const int* data;
  int row, column;
};

// This describes a [blocks, block size, heads, head size] tensor, with strides in bytes. In a
// compact cache, the stride `slot` is valid only within a tile of 16 tokens.
struct PagedCache {
  const char* data;
  int64_t head;
  uint32_t block, slot;
};

// This describes the 16-bit cache in which kvslice_int4 keeps each request's recent tokens.
struct RecentCache {
  PagedCache key, value;
  BlockTable table;
  Indices blocks;  // Only its limit and its fault record are used.
  Divider block_size;
  // Attention may also get the step's own keys and values, as a cache of one block.
  PagedCache own_key, own_value;
};

constexpr int kNotHeld = 0;  // This block in the table of recent tokens stands for no block.

// These are the arguments for encoding the tiles of kvslice_int4 that a step completes.
struct Encode {
  CompactCache tiles;
  BlockTable table;
  Indices blocks;  // Only its limit and its fault record are used.
  Divider block_size;
  RecentCache recent;
  Indices lengths, query_starts;
  Rows key, value;  // If these have no data, the step's tokens are in the recent cache.
  int requests, tokens, heads;
  Dtype dtype;
};

struct Write {
  Side key, value;
  Indices slots;
  Divider block_size;
  int tokens, heads;
  Dtype dtype;
  CacheFormat format;
  CompactCache compact;  // A compact format uses this in place of each side's cache.

  CodecKind codec() const { return traits_of(format).codec; }
};

// These are the arguments for the norm and RoPE of a fused write. `Write::tokens` may be less than
// `tokens`, and the remaining rows are then padding.
struct Rope {
  Rows query, out;
  Scale out_scale;    // If this has data, `out` is e4m3. It is indexed by KV head.
  Indices positions;  // If this has no data, `cos_sin` has a row for each token.
  const void *cos_sin, *query_weight, *key_weight;  // A null weight means no norm.
  float epsilon;
  int tokens, query_heads, rotary_dim;
  bool neox;
};

// A gather copies or dequantises tokens from a flash cache into each side's `rows`.
struct Gather {
  static constexpr int kZeros = -1;  // This slot gives a row of zeros. A lower one skips the row.

  Side key, value;
  CompactCache compact;  // A compact format uses this in place of each side's cache.
  // These are a slot for each row or, if `by_block`, one sequence's block table. Row i is then
  // token `start` + i of that sequence.
  Indices indices;
  Divider block_size;
  int start, tokens, heads;
  int element_bytes;  // This is the size of an element of the cache.
  bool by_block, dequantizes;
  Dtype dtype;  // The rows have this type if the gather dequantises.
};

// This describes a [heads, tokens] float32 tensor of log-sum-exps.
struct Lse {
  float* data;
  int64_t head, token;
};

// A merge joins two attention results over disjoint keys into `out`, which may be `a`.
struct Merge {
  Rows a, b, out;
  Lse a_lse, b_lse, out_lse;
  int tokens, heads, head_size;
  Dtype dtype;  // This is the type of `b`. `a` and `out` have it too, or are float32.
  bool a_is_float, out_is_float;
};

// Returns how many int32s of scratch `launch_write` needs. They need no initial value.
int64_t write_scratch(const Write& write);

void launch_write(const Write& write, int32_t* scratch, cudaStream_t stream);
void launch_compact_write(const Write& write, cudaStream_t stream);
void launch_rope_write(const Rope& rope, const Write& write, cudaStream_t stream);
void launch_encode(const Encode& encode, cudaStream_t stream);
void launch_gather(const Gather& gather, cudaStream_t stream);
void launch_compact_gather(const Gather& gather, cudaStream_t stream);
void launch_int4_gather(const Gather& gather, cudaStream_t stream);
void launch_merge(const Merge& merge, cudaStream_t stream);

}  // namespace kvslice
