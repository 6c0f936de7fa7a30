// This file implements the attention ops on CUDA. vllm_kvslice/ops has the schemas and references.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <optional>

#include "attention/args.h"
#include "faults.h"
#include "paged.h"

namespace kvslice {
namespace {

constexpr int64_t kMaxHeads = 4096;

// vllm_kvslice/ops/attention.py has already checked most of these sizes, and names a bad one. They
// are checked again because the kernels' memory safety depends on them.
StepShape step_shape(int64_t requests, int64_t tokens, int64_t max_query_len, int64_t query_heads,
                     int64_t kv_heads, int64_t head_size, int64_t block_size, CacheFormat format,
                     std::optional<int64_t> window, bool share) {
  const FormatTraits traits = traits_of(format);
  const int max_group = head_size > kLongestWholeHead ? kMaxLongHeadRows : kMaxGroup;
  require(requests <= kMaxRequests, "block_table must have at most 2048 requests");
  require(tokens >= 0 && tokens <= kMaxTokens && max_query_len >= 1 && max_query_len <= kMaxTokens,
          "tokens and max_query_len must be at most 131072");
  require(kv_heads > 0 && query_heads > 0 && query_heads % kv_heads == 0,
          "query must have a multiple of key_cache's heads");
  require(query_heads / kv_heads <= max_group && query_heads <= kMaxHeads,
          "query must have at most 32 heads for each KV head (16 of size 512), and 4096 in all");
  require(traits.takes_head_size(head_size),
          "query must have a head size that the attention kernel takes for this cache format");
  require(block_size > 0 && block_size <= kMaxLength && block_size % traits.tile_tokens == 0,
          "key_cache must have blocks of a size that 16 divides, or 64 for kvslice_int4");
  require(!window || !traits.recent_tokens, "window must be None for kvslice_int4");
  require(!window || *window >= 1, "window must be at least 1");
  const auto to_int = [](int64_t n) { return static_cast<int>(n); };
  return {to_int(requests),
          to_int(tokens),
          to_int(max_query_len),
          to_int(query_heads),
          to_int(kv_heads),
          to_int(head_size),
          to_int(block_size),
          traits.token_bytes(head_size),
          to_int(std::min<int64_t>(window.value_or(kMaxLength), kMaxLength)),
          share,
          traits.codec == CodecKind::kCopy,
          traits.codec == CodecKind::kFp8,
          traits.codec == CodecKind::kCompact};
}

Rows rows_of(const Arg& arg) {
  arg.require(arg.has_aligned_heads(4 * arg.tensor.element_size()),
              "must have dense heads that are aligned to 4 elements");
  return arg.rows();
}

void read_compact_cache(AttentionArgs& args, const Arg& query, const Arg& keys, const Arg& values) {
  const auto [data, block, head, tile] = keys.compact_cache(args.format, kAny, query.size[2]);
  values.require_alias_of(keys);
  query.require(query.is_16_bit_float(), "must be float16 or bfloat16 for a compact cache");
  keys.require(block <= kMaxIndex, "has too large a stride");
  args.key = {data, head, static_cast<uint32_t>(block), static_cast<uint32_t>(tile.head_size)};
  args.value = args.key;
  args.value.data += tile.values(), args.value.slot = tile.head_size * tile.value_bits / 8;
}

void read_plain_caches(AttentionArgs& args, const Arg& query, const Arg& keys, const Arg& values) {
  keys.require_shape(kCacheShape, {kAny, kAny, kAny, query.size[2]});
  values.require_shape(kCacheShape, {keys.size[0], keys.size[1], keys.size[2], keys.size[3]});
  keys.require(keys.type == scalar_type_of(args.format), "must have its cache format's dtype");
  keys.require(keys.type == query.type || keys.type == ScalarType::Float8_e4m3fn,
               "must be float8_e4m3fn or have query's dtype");
  values.require(values.type == keys.type, "must have key_cache's dtype");
  args.key = cache_of(keys), args.value = cache_of(values);
}

// Checks the query, the output and the caches against each other, and describes them for the
// kernel.
AttentionArgs tensors_of(const Arg& out, const Arg& query, const Arg& keys, const Arg& values,
                         CacheFormat format) {
  query.require_shape(kRowsShape, {kAny, kAny, kAny});
  out.require_shape(kRowsShape, {query.size[0], query.size[1], query.size[2]});
  AttentionArgs args{};
  args.format = format;
  args.query_is_fp8 = query.type == ScalarType::Float8_e4m3fn;
  out.require(out.is_16_bit_float(), "must be float16 or bfloat16");
  query.require(args.query_is_fp8 || query.type == out.type,
                "must be float8_e4m3fn or have out's dtype");
  if (traits_of(format).is_one_tensor()) {
    read_compact_cache(args, query, keys, values);
    out.require_compact_rows();
  } else {
    read_plain_caches(args, query, keys, values);
  }
  keys.require(keys.size[0] > 0 && keys.size[0] <= kMaxIndex, "must have 1 to 2^31 blocks");
  args.query = rows_of(query), args.out = rows_of(out);
  args.blocks.limit = keys.size[0];
  args.dtype = out.float_type();
  return args;
}

PagedCache own_rows(const Arg& rows, const Arg& query, int64_t kv_heads) {
  rows.require_shape(kRowsShape, {query.size[0], kv_heads, query.size[2]});
  rows.require(rows.type == query.type, "must have query's dtype");
  rows.require(rows.has_aligned_heads(kVectorBytes),
               "must have dense heads that are aligned to 16 bytes");
  rows.require(rows.stride_of(0) <= kMaxSlotStride, "has too large a stride");
  rows.require_same_device(query);
  const int64_t bytes = rows.tensor.element_size();
  return {static_cast<const char*>(rows.tensor.data_ptr()), rows.stride_of(1) * bytes, 0,
          static_cast<uint32_t>(rows.stride_of(0) * bytes)};
}

Plan plan_in(const Arg& buffer, const StepShape& shape) {
  buffer.require_shape("[ints]", {lay_out_plan(shape, nullptr).ints});
  buffer.require(buffer.type == ScalarType::Int && buffer.has_aligned_heads(kVectorBytes),
                 "must be dense, aligned int32");
  return lay_out_plan(shape, static_cast<int32_t*>(buffer.tensor.data_ptr()));
}

void plan_attention(Tensor plan_buffer, OptionalTensor key_counts, Tensor seq_lens,
                    Tensor query_starts, Tensor block_table, int64_t tokens, int64_t max_query_len,
                    int64_t query_heads, int64_t kv_heads, int64_t head_size, int64_t block_size,
                    int64_t cache_format, std::optional<int64_t> window, bool share,
                    OptionalTensor recent_table, int64_t recent_block_size) {
  const Arg table{"block_table", block_table}, lengths{"seq_lens", seq_lens};
  const Arg starts{"query_starts", query_starts}, plan{"plan", plan_buffer};
  PlanArgs args{};
  args.table = table_of(table);
  args.shape = step_shape(table.size[0], tokens, max_query_len, query_heads, kv_heads, head_size,
                          block_size, format_of(cache_format), window, share);
  args.plan = plan_in(plan, args.shape);
  int64_t longest = std::min<int64_t>(table.size[1] * block_size, kMaxLength);
  require(recent_table.has_value() == args.shape.is_int4(),
          "recent_table must be given for kvslice_int4, and only for it");
  if (recent_table) {
    const Arg recent{"recent_table", *recent_table};
    recent.require_shape("[requests, blocks]", {table.size[0], kAny});
    require_recent_block_size(recent_block_size);
    args.recent_table = table_of(recent), args.recent_block_size = recent_block_size;
    args.recent_tokens = traits_of(CacheFormat::kInt4).recent_tokens;
    longest = std::min(longest, recent.size[1] * recent_block_size);
  }
  args.lengths = int32_vector(lengths, "[requests]", table.size[0], longest + 1);
  args.query_starts = int32_vector(starts, "[requests + 1]", table.size[0] + 1, tokens + 1);
  if (key_counts) {
    const Arg counts{"key_counts", *key_counts};
    counts.require_shape("[attended, read]", {2});
    counts.require(counts.type == ScalarType::Long && counts.stride[0] == 1, "must be dense int64");
    counts.require_same_device(table);
    args.key_counts = static_cast<int64_t*>(key_counts->data_ptr());
  }
  for (const Arg* arg : {&table, &lengths, &starts, &plan}) arg->require_same_device(table);
  if (recent_table) Arg{"recent_table", *recent_table}.require_same_device(table);

  const OnDevice device(table);
  args.lengths.fault = fault_record(IndexKind::kLength);
  args.query_starts.fault = fault_record(IndexKind::kQueryStart);
  fit_to_device(args.plan, args.shape);
  launch_plan(args, device.stream);
}

int64_t attention_workspace_floats(Tensor block_table, int64_t tokens, int64_t max_query_len,
                                   int64_t query_heads, int64_t kv_heads, int64_t head_size,
                                   int64_t block_size, int64_t cache_format,
                                   std::optional<int64_t> window, bool share) {
  const Arg table{"block_table", block_table};
  table.require_shape("[requests, blocks]", {kAny, kAny});
  const StepShape shape = step_shape(table.size[0], tokens, max_query_len, query_heads, kv_heads,
                                     head_size, block_size, format_of(cache_format), window, share);
  table.require_same_device(table);
  const OnDevice device(table);
  Plan plan = lay_out_plan(shape, nullptr);
  fit_to_device(plan, shape);
  return workspace_floats(shape, plan);
}

void paged_attention(Tensor out_tensor, OptionalTensor lse, OptionalTensor workspace_tensor,
                     Tensor query_tensor, Tensor key_cache, OptionalTensor value_cache,
                     Tensor plan_buffer, Tensor block_table, int64_t max_query_len,
                     int64_t cache_format, std::optional<int64_t> window, bool share, double scale,
                     OptionalTensor sinks, double softcap, OptionalTensor q_scale,
                     OptionalTensor k_scale, OptionalTensor v_scale, OptionalTensor recent_keys,
                     OptionalTensor recent_values, OptionalTensor recent_table, OptionalTensor key,
                     OptionalTensor value) {
  const Arg out{"out", out_tensor}, query{"query", query_tensor};
  const Arg keys{"key_cache", key_cache}, values{"value_cache", values_of(value_cache, key_cache)};
  const Arg table{"block_table", block_table}, plan{"plan", plan_buffer};
  AttentionArgs args = tensors_of(out, query, keys, values, format_of(cache_format));
  const int64_t tokens = query.size[0], heads = query.size[1], kv_heads = keys.size[2];
  require(softcap >= 0 && softcap <= kMaxSoftcap, "softcap must be from 0 to 1000");
  args.set_scale(scale, softcap);
  args.table = table_of(table);
  args.shape = step_shape(table.size[0], tokens, max_query_len, heads, kv_heads, query.size[2],
                          keys.size[1], args.format, window, share);
  args.plan = plan_in(plan, args.shape);
  if (sinks) {
    const Arg arg{"sinks", *sinks};
    arg.require_shape("[heads]", {heads});
    args.sinks = {sinks->data_ptr(), arg.stride[0], arg.float_type()};
  }
  if (lse) {
    const Arg arg{"lse", *lse};
    arg.require_shape("[tokens, heads]", {tokens, heads});
    arg.require(arg.type == ScalarType::Float, "must be float32");
    args.lse = {static_cast<float*>(lse->data_ptr()), arg.stride[1], arg.stride[0]};
  }
  const OptionalScale q{"q_scale", q_scale}, k{"k_scale", k_scale}, v{"v_scale", v_scale};
  args.query_scale = q.scale(kv_heads);
  args.key_scale = k.scale(kv_heads);
  args.value_scale = v.scale(kv_heads);
  RecentCache recent{};
  require((recent_keys && recent_values && recent_table) == args.shape.is_int4(),
          "recent must be given for kvslice_int4, and only for it");
  if (args.shape.is_int4()) {
    const RecentArgs given(*recent_keys, *recent_values, *recent_table);
    recent = given.describe(table.size[0], kv_heads, query.size[2]);
    given.keys.require(given.keys.type == query.type, "must have query's dtype");
    given.require_same_device(query);
  }
  require(key.has_value() == value.has_value(), "key and value must be given together");
  if (key) {
    require(args.shape.is_int4(), "key and value are only for kvslice_int4");
    recent.own_key = own_rows({"key", *key}, query, kv_heads);
    recent.own_value = own_rows({"value", *value}, query, kv_heads);
  }
  for (const Arg* arg : {&query, &out, &keys, &values, &table, &plan})
    arg->require_same_device(query);
  for (const OptionalScale* each : {&q, &k, &v}) each->require_same_device(query);
  if (sinks) Arg{"sinks", *sinks}.require_same_device(query);
  if (lse) Arg{"lse", *lse}.require_same_device(query);
  if (!tokens) return;

  const OnDevice device(query);
  fit_to_device(args.plan, args.shape);
  require(!key || has_wgmma(), "key and value need a Hopper GPU");
  const int64_t floats = workspace_floats(args.shape, args.plan);
  if (!workspace_tensor) {
    workspace_tensor = torch::stable::new_empty(plan_buffer, {floats}, ScalarType::Float);
  }
  const Arg workspace{"workspace", *workspace_tensor};
  workspace.require_same_device(query);
  workspace.require(workspace.type == ScalarType::Float && workspace.size.size() == 1 &&
                        workspace.has_aligned_heads(kVectorBytes) && workspace.size[0] >= floats,
                    "must be dense, aligned float32, with at least the plan's workspace_floats");
  args.workspace = static_cast<float*>(workspace_tensor->data_ptr());
  args.blocks.fault = fault_record(IndexKind::kBlock);
  if (args.shape.is_int4()) recent.blocks.fault = fault_record(IndexKind::kRecentBlock);
  args.block_size = Divider(args.shape.block_size);
  args.group = Divider(heads / kv_heads);
  args.kv_heads = Divider(kv_heads);
  launch_attention(args, recent, device.stream);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(kvslice, CUDA, m) {
  m.impl("plan_attention", TORCH_BOX(&plan_attention));
  m.impl("attention_workspace_floats", TORCH_BOX(&attention_workspace_floats));
  m.impl("paged_attention", TORCH_BOX(&paged_attention));
}

}  // namespace kvslice
