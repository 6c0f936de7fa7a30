// The CUDA side of the ops around a prefill's attention. Their schemas are in vllm_kvslice/ops.
#include <torch/csrc/stable/library.h>

#include "faults.h"
#include "tensors.h"

namespace kvslice {
namespace {

void gather_cache(Tensor key_tensor, Tensor value_tensor, Tensor key_cache_tensor,
                  Tensor value_cache_tensor, Tensor block_table, int64_t start,
                  std::optional<Tensor> k_scale, std::optional<Tensor> v_scale) {
  const Arg key{"key", key_tensor}, value{"value", value_tensor}, table{"block_table", block_table};
  const Arg keys{"key_cache", key_cache_tensor}, values{"value_cache", value_cache_tensor};
  constexpr auto kRows = "[tokens, heads, head size]";
  constexpr auto kCache = "[blocks, block size, heads, head size]";
  key.require_shape(kRows, {kAny, kAny, kAny});
  const int64_t tokens = key.size[0], heads = key.size[1], size = key.size[2];
  value.require_shape(kRows, {tokens, heads, size});
  keys.require_shape(kCache, {kAny, kAny, heads, size});
  values.require_shape(kCache, {keys.size[0], keys.size[1], heads, size});
  key.require(key_tensor.element_size() <= 4, "must have elements of at most 4 bytes");
  const bool widens = keys.type == ScalarType::Float8_e4m3fn && key.is_16_bit_float();
  value.require(value.type == key.type, "must have key's dtype");
  keys.require(widens || keys.type == key.type,
               "must have key's dtype, or be float8_e4m3fn with a 16-bit key");
  values.require(values.type == keys.type, "must have key_cache's dtype");
  const OptionalScale key_scale{"k_scale", k_scale, heads}, value_scale{"v_scale", v_scale, heads};
  keys.require(widens || !(k_scale || v_scale), "takes scales only if it is widened from fp8");
  Indices blocks = table.indices(keys.size[0], /*negative_is_padding=*/false);
  table.require(
      start >= 0 && start <= kMaxIndex - tokens && start + tokens <= table.size[0] * keys.size[1],
      "does not reach all of the tokens from start on");
  for (const Arg* arg : {&key, &value, &keys, &values, &table}) arg->require_beside(key);
  for (const OptionalScale* scale : {&key_scale, &value_scale}) scale->require_beside(key);
  if (key_tensor.numel() == 0) return;

  const OnDevice device(key);
  blocks.fault = fault_record(IndexKind::kBlock);
  launch_gather({{key.rows(), keys.flash_cache(), key_scale.scale, static_cast<int>(size)},
                 {value.rows(), values.flash_cache(), value_scale.scale, static_cast<int>(size)},
                 blocks,
                 Divider(keys.size[1]),
                 static_cast<int>(start),
                 static_cast<int>(tokens),
                 static_cast<int>(heads),
                 static_cast<int>(key_cache_tensor.element_size()),
                 widens,
                 widens ? key.float_type() : Dtype{}},
                device.stream);
}

void widen_cache(Tensor key_tensor, Tensor value_tensor, Tensor cache_tensor, Tensor slots_tensor) {
  const Arg key{"key", key_tensor}, value{"value", value_tensor};
  const Arg cache{"cache", cache_tensor}, slots{"slots", slots_tensor};
  constexpr auto kRows = "[tokens, heads, head size]";
  slots.require_shape("[tokens]", {kAny});
  key.require_shape(kRows, {slots.size[0], kAny, kAny});
  value.require_shape(kRows, {key.size[0], key.size[1], key.size[2]});
  value.require(value.type == key.type, "must have key's dtype");
  for (const Arg* rows : {&key, &value}) rows->require_compact_rows();
  Widen widen{key.rows(), value.rows(), cache.compact_cache(key.size[1], key.size[2])};
  widen.slots = slots.indices(cache.size[0] * cache.size[1], /*negative_is_padding=*/true);
  for (const Arg* arg : {&key, &value, &cache, &slots}) arg->require_beside(key);
  if (key_tensor.numel() == 0) return;

  const OnDevice device(key);
  widen.slots.fault = fault_record(IndexKind::kSlot);
  widen.block_size = Divider(std::max<int64_t>(cache.size[1], 1));
  widen.tokens = key.size[0], widen.heads = key.size[1], widen.dtype = key.float_type();
  launch_widen(widen, device.stream);
}

// All are [batch, heads, tokens, ...]. A launch takes one sequence.
void merge_attention(Tensor out_tensor, Tensor out_lse_tensor, Tensor a_tensor, Tensor a_lse_tensor,
                     Tensor b_tensor, Tensor b_lse_tensor) {
  const Arg out{"out", out_tensor}, a{"a", a_tensor}, b{"b", b_tensor};
  const Arg out_lse{"out_lse", out_lse_tensor}, a_lse{"a_lse", a_lse_tensor};
  const Arg b_lse{"b_lse", b_lse_tensor};
  constexpr auto kShape = "[batch, heads, tokens, head size]";
  b.require_shape(kShape, {kAny, kAny, kAny, kAny});
  const Dtype dtype = b.float_type();
  for (const Arg* arg : {&out, &a}) {
    arg->require_shape(kShape, {b.size[0], b.size[1], b.size[2], b.size[3]});
    arg->require(arg->type == b.type || arg->type == ScalarType::Float,
                 "must be float32 or have b's dtype");
  }
  for (const Arg* arg : {&out_lse, &a_lse, &b_lse}) {
    arg->require_shape("[batch, heads, tokens]", {b.size[0], b.size[1], b.size[2]});
    arg->require(arg->type == ScalarType::Float, "must be float32");
  }
  b.require(std::max(b.size[1], b.size[2]) * b.size[3] <= kMaxIndex / 2, "is too large");
  for (const Arg* arg : {&b, &out, &a, &out_lse, &a_lse, &b_lse}) arg->require_beside(b);
  if (b_tensor.numel() == 0) return;

  const OnDevice device(b);
  for (int64_t sequence = 0; sequence < b.size[0]; ++sequence) {
    const auto start = [&](const Arg& arg) -> void* {
      return static_cast<char*>(arg.tensor.data_ptr()) +
             sequence * arg.stride[0] * arg.tensor.element_size();
    };
    const auto rows = [&](const Arg& arg) {
      return Rows{start(arg), arg.step(2), arg.step(1), arg.stride[3]};
    };
    const auto lse = [&](const Arg& arg) {
      return Lse{static_cast<float*>(start(arg)), arg.step(1), arg.step(2)};
    };
    launch_merge(
        {rows(a), rows(b), rows(out), lse(a_lse), lse(b_lse), lse(out_lse),
         static_cast<int>(b.size[2]), static_cast<int>(b.size[1]), static_cast<int>(b.size[3]),
         dtype, a.type == ScalarType::Float, out.type == ScalarType::Float},
        device.stream);
  }
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(kvslice, CUDA, m) {
  m.impl("gather_cache", TORCH_BOX(&gather_cache));
  m.impl("widen_cache", TORCH_BOX(&widen_cache));
  m.impl("merge_attention", TORCH_BOX(&merge_attention));
}

}  // namespace kvslice
