// The CUDA side of the attention ops. Their schemas and references are in vllm_kvslice/ops.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <optional>
#include <tuple>

#include "attention/args.h"
#include "faults.h"
#include "tensors.h"

namespace kvslice {
namespace {

using Optional = std::optional<Tensor>;

constexpr int64_t kMaxSlotStride = 1 << 26, kMaxHeads = 4096;
constexpr auto kRows = "[tokens, heads, head size]";
constexpr auto kCache = "[blocks, block size, heads, head size]";

void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(std::string("kvslice: ") + rule);
}

// The kernels' limits. vllm_kvslice/limits.py states them for callers.
StepShape step_shape(int64_t requests, int64_t tokens, int64_t max_query_len, int64_t query_heads,
                     int64_t kv_heads, int64_t head_size, int64_t block_size, int64_t token_bytes,
                     std::optional<int64_t> window, bool share) {
  require(requests <= kMaxRequests, "block_table must have at most 2048 requests");
  require(tokens >= 0 && tokens <= kMaxTokens, "tokens must be from 0 to 131072");
  require(max_query_len >= 1 && max_query_len <= kMaxTokens,
          "max_query_len must be from 1 to 131072");
  require(kv_heads > 0 && query_heads > 0 && query_heads % kv_heads == 0,
          "query must have a multiple of key_cache's heads");
  require(query_heads / kv_heads <= kMaxGroup && query_heads <= kMaxHeads,
          "query must have at most 32 heads for each KV head, and 4096 in all");
  require(head_size == 64 || head_size == 128 || head_size == 256 || head_size == 512,
          "query must have a head size of 64, 128, 256 or 512");
  require(head_size < 512 || (query_heads / kv_heads <= 16 && token_bytes % head_size == 0),
          "with heads of 512, query must have at most 16 for each KV head, and no compact cache");
  require(block_size > 0 && block_size <= kMaxLength && block_size % kMmaKeys == 0,
          "key_cache must have blocks of a size that 16 divides");
  const auto is_compact = [&](int value_bits) {
    return token_bytes == CompactTile{static_cast<int>(head_size), value_bits}.token_bytes();
  };
  require(token_bytes == 4 * head_size || token_bytes == 2 * head_size || is_compact(8) ||
              is_compact(4),
          "key_cache must have 8 or 16 bits an element, or a compact format");
  require(!window || *window >= 1, "window must be at least 1");
  const auto narrow = [](int64_t n) { return static_cast<int>(n); };
  return {narrow(requests),
          narrow(tokens),
          narrow(max_query_len),
          narrow(query_heads),
          narrow(kv_heads),
          narrow(head_size),
          narrow(block_size),
          narrow(token_bytes),
          narrow(std::min<int64_t>(window.value_or(kMaxLength), kMaxLength)),
          share};
}

BlockTable table_of(const Arg& table) {
  table.require_shape("[requests, blocks]", {kAny, kAny});
  table.require(table.type == ScalarType::Int, "must be int32");
  table.require(std::max(table.step(0), table.step(1)) <= kMaxIndex, "has too large a stride");
  return {static_cast<const int*>(table.tensor.data_ptr()), static_cast<int>(table.step(0)),
          static_cast<int>(table.step(1))};
}

Rows rows_of(const Arg& arg) {
  arg.require(arg.has_aligned_heads(4 * arg.tensor.element_size()),
              "must have dense heads that are aligned to 4 elements");
  return arg.rows();
}

PagedCache cache_of(const Arg& cache) {
  const int64_t bytes = cache.tensor.element_size();
  cache.require(cache.has_aligned_heads(kPieceBytes),
                "must have dense heads that are aligned to 16 bytes");
  cache.require(cache.step(0) <= kMaxIndex && cache.step(1) <= kMaxSlotStride,
                "has too large a stride");
  return {static_cast<const char*>(cache.tensor.data_ptr()), cache.step(2) * bytes,
          static_cast<uint32_t>(cache.step(0) * bytes),
          static_cast<uint32_t>(cache.step(1) * bytes)};
}

void read_compact_cache(AttentionArgs& args, const Arg& query, const Arg& keys, const Arg& values) {
  const auto [data, block, head, tile] = keys.compact_cache(kAny, query.size[2]);
  values.require_alias_of(keys);
  query.require(query.is_16_bit_float(), "must be float16 or bfloat16 for a compact cache");
  keys.require(block <= kMaxIndex, "has too large a stride");
  args.key = {data, head, static_cast<uint32_t>(block), static_cast<uint32_t>(tile.head_size)};
  args.value = args.key;
  args.value.data += tile.values(), args.value.slot = tile.head_size * tile.value_bits / 8;
}

void read_plain_caches(AttentionArgs& args, const Arg& query, const Arg& keys, const Arg& values) {
  keys.require_shape(kCache, {kAny, kAny, kAny, query.size[2]});
  values.require_shape(kCache, {keys.size[0], keys.size[1], keys.size[2], keys.size[3]});
  keys.require(keys.type == query.type || keys.type == ScalarType::Float8_e4m3fn,
               "must be float8_e4m3fn or have query's dtype");
  values.require(values.type == keys.type, "must have key_cache's dtype");
  args.key = cache_of(keys), args.value = cache_of(values);
}

Indices int32_vector(const Arg& arg, const char* meaning, int64_t size, int64_t limit) {
  arg.require_shape(meaning, {size});
  arg.require(arg.type == ScalarType::Int, "must be int32");
  return arg.indices(limit, /*negative_is_padding=*/false);
}

// The query, the output and the caches, checked against each other.
AttentionArgs tensors_of(const Arg& out, const Arg& query, const Arg& keys, const Arg& values) {
  query.require_shape(kRows, {kAny, kAny, kAny});
  out.require_shape(kRows, {query.size[0], query.size[1], query.size[2]});
  AttentionArgs args{};
  args.query_is_fp8 = query.type == ScalarType::Float8_e4m3fn;
  out.require(out.is_16_bit_float(), "must be float16 or bfloat16");
  query.require(args.query_is_fp8 || query.type == out.type,
                "must be float8_e4m3fn or have out's dtype");
  if (keys.type == ScalarType::Byte) {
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

// Returns the plan, and how many floats of workspace a call with it needs.
std::tuple<Tensor, int64_t> plan_attention(Tensor block_table, Tensor seq_lens, Tensor query_starts,
                                           Optional key_counts, int64_t tokens,
                                           int64_t max_query_len, int64_t query_heads,
                                           int64_t kv_heads, int64_t head_size, int64_t block_size,
                                           int64_t token_bytes, std::optional<int64_t> window,
                                           bool share) {
  const Arg table{"block_table", block_table}, lengths{"seq_lens", seq_lens};
  const Arg starts{"query_starts", query_starts};
  PlanArgs args{};
  args.table = table_of(table);
  args.shape = step_shape(table.size[0], tokens, max_query_len, query_heads, kv_heads, head_size,
                          block_size, token_bytes, window, share);
  const int64_t longest = std::min<int64_t>(table.size[1] * block_size, kMaxLength);
  args.lengths = int32_vector(lengths, "[requests]", table.size[0], longest + 1);
  args.query_starts = int32_vector(starts, "[requests + 1]", table.size[0] + 1, tokens + 1);
  if (key_counts) {
    const Arg counts{"key_counts", *key_counts};
    counts.require_shape("[attended, read]", {2});
    counts.require(counts.type == ScalarType::Long && counts.stride[0] == 1, "must be dense int64");
    counts.require_beside(table);
    args.key_counts = static_cast<int64_t*>(key_counts->data_ptr());
  }
  for (const Arg* arg : {&table, &lengths, &starts}) arg->require_beside(table);

  const OnDevice device(table);
  args.lengths.fault = fault_record(IndexKind::kLength);
  args.query_starts.fault = fault_record(IndexKind::kQueryStart);
  const int64_t ints = lay_out_plan(args.shape, nullptr).ints;
  Tensor buffer = torch::stable::new_empty(block_table, {ints}, ScalarType::Int);
  args.plan = lay_out_plan(args.shape, static_cast<int32_t*>(buffer.data_ptr()));
  launch_plan(args, device.stream);
  return {buffer, workspace_floats(args.shape, args.plan)};
}

void paged_attention(Tensor out_tensor, Optional lse, Tensor workspace_tensor, Tensor query_tensor,
                     Tensor key_cache, Tensor value_cache, Tensor plan_buffer, Tensor block_table,
                     int64_t max_query_len, std::optional<int64_t> window, bool share, double scale,
                     Optional sinks, double softcap, Optional q_scale, Optional k_scale,
                     Optional v_scale) {
  const Arg out{"out", out_tensor}, query{"query", query_tensor};
  const Arg keys{"key_cache", key_cache}, values{"value_cache", value_cache};
  const Arg table{"block_table", block_table}, plan{"plan", plan_buffer};
  const Arg workspace{"workspace", workspace_tensor};
  AttentionArgs args = tensors_of(out, query, keys, values);
  const int64_t tokens = query.size[0], heads = query.size[1], kv_heads = keys.size[2];
  require(softcap >= 0, "softcap must not be negative");
  args.set_scale(scale, softcap);
  args.table = table_of(table);
  const int64_t token_bytes =
      keys.size[3] * (keys.type == ScalarType::Byte ? 1 : 2 * key_cache.element_size());
  args.shape = step_shape(table.size[0], tokens, max_query_len, heads, kv_heads, query.size[2],
                          keys.size[1], token_bytes, window, share);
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
  const OptionalScale q{"q_scale", q_scale, kv_heads}, k{"k_scale", k_scale, kv_heads};
  const OptionalScale v{"v_scale", v_scale, kv_heads};
  args.query_scale = q.scale, args.key_scale = k.scale, args.value_scale = v.scale;
  for (const Arg* arg : {&query, &out, &keys, &values, &table, &plan, &workspace}) {
    arg->require_beside(query);
  }
  for (const OptionalScale* each : {&q, &k, &v}) each->require_beside(query);
  if (sinks) Arg{"sinks", *sinks}.require_beside(query);
  if (lse) Arg{"lse", *lse}.require_beside(query);

  const OnDevice device(query);
  args.plan = lay_out_plan(args.shape, static_cast<int32_t*>(plan_buffer.data_ptr()));
  plan.require(plan.type == ScalarType::Int && plan_buffer.numel() == args.plan.ints,
               "was made for other sizes");
  workspace.require(workspace.type == ScalarType::Float && workspace.size.size() == 1 &&
                        workspace.has_aligned_heads(kPieceBytes) &&
                        workspace.size[0] >= workspace_floats(args.shape, args.plan),
                    "must be dense, aligned float32, with at least the plan's workspace_floats");
  if (!tokens) return;
  args.workspace = static_cast<float*>(workspace_tensor.data_ptr());
  args.blocks.fault = fault_record(IndexKind::kBlock);
  args.block_size = Divider(args.shape.block_size);
  args.group = Divider(heads / kv_heads);
  args.kv_heads = Divider(kv_heads);
  launch_attention(args, device.stream);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(kvslice, CUDA, m) {
  m.impl("plan_attention", TORCH_BOX(&plan_attention));
  m.impl("paged_attention", TORCH_BOX(&paged_attention));
}

}  // namespace kvslice
