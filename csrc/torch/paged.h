// These helpers check and describe a step's tables and its paged caches, for the attention ops and
// the encoder.
#pragma once

#include <algorithm>

#include "attention/args.h"
#include "tensors.h"

namespace kvslice {

constexpr int64_t kMaxSlotStride = 1 << 26;

inline BlockTable table_of(const Arg& table) {
  table.require_shape("[requests, blocks]", {kAny, kAny});
  table.require(table.type == ScalarType::Int, "must be int32");
  table.require(std::max(table.stride_of(0), table.stride_of(1)) <= kMaxIndex,
                "has too large a stride");
  return {static_cast<const int*>(table.tensor.data_ptr()), static_cast<int>(table.stride_of(0)),
          static_cast<int>(table.stride_of(1))};
}

inline PagedCache cache_of(const Arg& cache) {
  const int64_t bytes = cache.tensor.element_size();
  cache.require(cache.has_aligned_heads(kVectorBytes),
                "must have dense heads that are aligned to 16 bytes");
  cache.require(cache.stride_of(0) <= kMaxIndex && cache.stride_of(1) <= kMaxSlotStride,
                "has too large a stride");
  return {static_cast<const char*>(cache.tensor.data_ptr()), cache.stride_of(2) * bytes,
          static_cast<uint32_t>(cache.stride_of(0) * bytes),
          static_cast<uint32_t>(cache.stride_of(1) * bytes)};
}

inline Indices int32_vector(const Arg& arg, const char* meaning, int64_t size, int64_t limit) {
  arg.require_shape(meaning, {size});
  arg.require(arg.type == ScalarType::Int, "must be int32");
  return arg.indices(limit, /*negative_is_padding=*/false);
}

inline void require_recent_block_size(int64_t size) {
  require(size > 0 && size <= kMaxLength && size % kMmaKeys == 0,
          "recent_block_size must be a multiple of 16");
}

// These are the arguments that hold the recent tokens of kvslice_int4.
struct RecentArgs {
  Arg keys, values, table;

  RecentArgs(const Tensor& keys, const Tensor& values, const Tensor& table)
      : keys{"recent_keys", keys}, values{"recent_values", values}, table{"recent_table", table} {}

  // The caller sets the result's fault record, after it has checked all the arguments.
  RecentCache describe(int64_t requests, int64_t heads, int64_t head_size) const {
    keys.require_shape(kCacheShape, {kAny, kAny, heads, head_size});
    values.require_shape(kCacheShape, {keys.size[0], keys.size[1], heads, head_size});
    keys.require(keys.is_16_bit_float(), "must be float16 or bfloat16");
    values.require(values.type == keys.type, "must have recent_keys' dtype");
    keys.require(keys.size[0] > 0 && keys.size[0] <= kMaxIndex, "must have 1 to 2^31 blocks");
    require_recent_block_size(keys.size[1]);
    table.require_shape("[requests, blocks]", {requests, kAny});
    RecentCache recent{cache_of(keys), cache_of(values), table_of(table)};
    recent.blocks.limit = keys.size[0];
    recent.block_size = Divider(keys.size[1]);
    return recent;
  }

  void require_same_device(const Arg& other) const {
    for (const Arg* arg : {&keys, &values, &table}) arg->require_same_device(other);
  }
};

}  // namespace kvslice
