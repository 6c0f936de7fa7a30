// This file implements `encode_tiles` on CUDA. vllm_kvslice/ops has its schema and its reference.
#include <torch/csrc/stable/library.h>

#include "faults.h"
#include "paged.h"

namespace kvslice {
namespace {

constexpr int64_t kMaxHeads = 65535;  // A grid's second dimension counts them.

void encode_tiles(Tensor kv_cache, Tensor recent_keys, Tensor recent_values, Tensor block_table,
                  Tensor recent_table, Tensor seq_lens, Tensor query_starts, int64_t tokens,
                  OptionalTensor key, OptionalTensor value) {
  const Arg cache{"kv_cache", kv_cache}, table{"block_table", block_table};
  const Arg lengths{"seq_lens", seq_lens}, starts{"query_starts", query_starts};
  const RecentArgs recent(recent_keys, recent_values, recent_table);
  Encode args{};
  args.table = table_of(table);
  recent.keys.require_shape(kCacheShape, {kAny, kAny, kAny, kAny});
  const int64_t requests = table.size[0], heads = recent.keys.size[2], size = recent.keys.size[3];
  require(requests <= kMaxRequests, "block_table must have at most 2048 requests");
  require(tokens >= 0 && tokens <= kMaxLength, "tokens must be from 0 to 2^26");
  recent.keys.require(heads <= kMaxHeads, "must have at most 65535 heads");
  args.recent = recent.describe(requests, heads, size);
  args.tiles = cache.compact_cache(CacheFormat::kInt4, heads, size);
  cache.require(cache.size[0] <= kMaxIndex && cache.size[1] > 0, "must have 1 to 2^31 blocks");
  const int64_t longest =
      std::min({table.size[1] * cache.size[1], recent.table.size[1] * recent.keys.size[1],
                int64_t{kMaxLength}});
  args.lengths = int32_vector(lengths, "[requests]", requests, longest + 1);
  args.query_starts = int32_vector(starts, "[requests + 1]", requests + 1, tokens + 1);
  require(key.has_value() == value.has_value(), "key and value must be given together");
  const auto rows_of = [&](const Arg& rows) {
    rows.require_shape(kRowsShape, {tokens, heads, size});
    rows.require(rows.type == recent.keys.type, "must have recent_keys' dtype");
    rows.require_compact_rows();
    return rows.rows();
  };
  if (key) {
    const Arg keys{"key", *key}, values{"value", *value};
    args.key = rows_of(keys), args.value = rows_of(values);
    for (const Arg* arg : {&keys, &values}) arg->require_same_device(cache);
  }
  for (const Arg* arg : {&cache, &table, &lengths, &starts}) arg->require_same_device(cache);
  recent.require_same_device(cache);
  if (!requests || !tokens || !heads) return;

  const OnDevice device(cache);
  args.requests = requests, args.tokens = tokens, args.heads = heads;
  args.dtype = recent.keys.float_type();
  args.block_size = Divider(cache.size[1]);
  args.blocks.limit = cache.size[0];
  args.blocks.fault = fault_record(IndexKind::kBlock);
  args.recent.blocks.fault = fault_record(IndexKind::kRecentBlock);
  args.lengths.fault = fault_record(IndexKind::kLength);
  args.query_starts.fault = fault_record(IndexKind::kQueryStart);
  launch_encode(args, device.stream);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(kvslice, CUDA, m) { m.impl("encode_tiles", TORCH_BOX(&encode_tiles)); }

}  // namespace kvslice
