// The CUDA side of decode attention. Its schema and reference are in vllm_kvslice/ops.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <cmath>
#include <optional>

#include "faults.h"
#include "tensors.h"

namespace kvslice {
namespace {

// These keep the kernels' arithmetic within 32 bits, and their grids within CUDA's limits.
constexpr int64_t kMaxLength = 1 << 26, kMaxStride = 1 << 26, kMaxRequests = 65535;

void decode_attention(Tensor out_tensor, Tensor query_tensor, Tensor key_cache, Tensor value_cache,
                      Tensor block_table, Tensor seq_lens, double scale,
                      std::optional<int64_t> window, std::optional<Tensor> q_scale,
                      std::optional<Tensor> k_scale, std::optional<Tensor> v_scale) {
  const Arg out{"out", out_tensor}, query{"query", query_tensor};
  const Arg keys{"key_cache", key_cache}, values{"value_cache", value_cache};
  const Arg table{"block_table", block_table}, lengths{"seq_lens", seq_lens};
  constexpr auto kRows = "[requests, heads, head size]";
  constexpr auto kCache = "[blocks, block size, heads, head size]";
  query.require_shape(kRows, {kAny, kAny, kAny});
  const int64_t requests = query.size[0], heads = query.size[1], size = query.size[2];
  out.require_shape(kRows, {requests, heads, size});
  keys.require_shape(kCache, {kAny, kAny, kAny, size});
  const int64_t blocks = keys.size[0], block_size = keys.size[1], kv_heads = keys.size[2];
  values.require_shape(kCache, {blocks, block_size, kv_heads, size});
  table.require_shape("[requests, blocks]", {requests, kAny});
  lengths.require_shape("[requests]", {requests});

  const bool is_fp8 = query.type == ScalarType::Float8_e4m3fn;
  out.require(out.type == ScalarType::Half || out.type == ScalarType::BFloat16,
              "must be float16 or bfloat16");
  query.require(is_fp8 || query.type == out.type, "must be float8_e4m3fn or have out's dtype");
  query.require(kv_heads > 0 && heads > 0 && heads % kv_heads == 0,
                "must have a multiple of key_cache's heads");
  query.require(heads / kv_heads <= kDecodeGroup && (size == 64 || size == 128),
                "must have a head size of 64 or 128, and at most 8 heads for each KV head");
  query.require(requests <= kMaxRequests, "is limited to 65535 requests");
  keys.require(blocks > 0 && block_size > 0 && block_size % kDecodeTile == 0,
               "must have blocks, of a size that 16 divides");
  for (const Arg* cache : {&keys, &values}) {
    cache->require(cache->type == query.type, "must have query's dtype");
    cache->require(blocks <= kMaxIndex && cache->stride[1] <= kMaxStride, "is too large");
  }
  for (const Arg* arg : {&table, &lengths}) {
    arg->require(arg->type == ScalarType::Int, "must be int32");
  }
  if (window && *window < 1) throw std::invalid_argument("kvslice: window must be at least 1");

  const auto scale_of = [&](const char* name, const std::optional<Tensor>& tensor) {
    return tensor ? Arg{name, *tensor}.scale(kv_heads) : Scale{};
  };
  const int64_t longest = std::min(table.size[1] * block_size, kMaxLength);
  Decode decode{query.rows(),
                out.rows(),
                keys.flash_cache(),
                values.flash_cache(),
                scale_of("q_scale", q_scale),
                scale_of("k_scale", k_scale),
                scale_of("v_scale", v_scale),
                lengths.indices(longest + 1, /*negative_is_padding=*/false),
                {block_table.data_ptr(), table.stride[1], false, false, static_cast<int>(blocks)},
                table.stride[0],
                Divider(block_size),
                static_cast<float>(scale * M_LOG2E),
                static_cast<int>(requests),
                static_cast<int>(heads),
                static_cast<int>(heads / kv_heads),
                static_cast<int>(size),
                static_cast<int>(std::min(window.value_or(kMaxLength), kMaxLength)),
                out.float_type(),
                is_fp8};
  for (const Arg* arg : {&query, &out, &keys, &values, &table, &lengths}) {
    arg->require_beside(query);
  }
  if (q_scale) Arg{"q_scale", *q_scale}.require_beside(query);
  if (k_scale) Arg{"k_scale", *k_scale}.require_beside(query);
  if (v_scale) Arg{"v_scale", *v_scale}.require_beside(query);
  if (requests == 0) return;

  const OnDevice device(query);
  decode.lengths.fault = fault_record(IndexKind::kLength);
  decode.blocks.fault = fault_record(IndexKind::kBlock);
  const Tensor scratch =
      torch::stable::new_empty(out_tensor, {decode_scratch(decode)}, ScalarType::Float);
  launch_decode(decode, static_cast<float*>(scratch.data_ptr()), device.stream);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(kvslice, CUDA, m) {
  m.impl("decode_attention", TORCH_BOX(&decode_attention));
}

}  // namespace kvslice
