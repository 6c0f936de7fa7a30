// This file implements the gathers and the merge on CUDA. vllm_kvslice/ops has their schemas.
#include <torch/csrc/stable/library.h>

#include <algorithm>

#include "faults.h"
#include "tensors.h"

namespace kvslice {
namespace {

// This checks the arguments that both gathers share, and launches the kernel.
struct GatherCall {
  Arg key, value, key_cache, value_cache, indices;
  OptionalScale k_scale, v_scale;
  Gather gather{};

  void read_rows(int64_t tokens) {
    key.require_shape(kRowsShape, {tokens, kAny, kAny});
    value.require_shape(kRowsShape, {key.size[0], key.size[1], key.size[2]});
    value.require(value.type == key.type, "must have key's dtype");
    gather.tokens = key.size[0], gather.heads = key.size[1];
    const int head_size = key.size[2];
    gather.key = {key.rows(), {}, k_scale.scale(gather.heads), head_size};
    gather.value = {value.rows(), {}, v_scale.scale(gather.heads), head_size};
  }

  void read_plain_caches(bool is_e4m3) {
    key_cache.require_shape(kCacheShape, {kAny, kAny, key.size[1], key.size[2]});
    value_cache.require_shape(kCacheShape,
                              {key_cache.size[0], key_cache.size[1], key.size[1], key.size[2]});
    key.require(key.tensor.element_size() <= 4, "must have elements of at most 4 bytes");
    gather.dequantizes = is_e4m3 && key.is_16_bit_float();
    key_cache.require(gather.dequantizes || key_cache.type == key.type,
                      "must have key's dtype, or be float8_e4m3fn with a 16-bit key");
    value_cache.require(value_cache.type == key_cache.type, "must have key_cache's dtype");
    key_cache.require(gather.dequantizes || !(k_scale.tensor || v_scale.tensor),
                      "takes scales only if it is dequantised from fp8");
    gather.key.cache = key_cache.flash_cache(), gather.value.cache = value_cache.flash_cache();
    gather.element_bytes = key_cache.tensor.element_size();
  }

  void read_compact_cache(CacheFormat format) {
    for (const Arg* rows : {&key, &value}) rows->require_compact_rows();
    gather.compact = key_cache.compact_cache(format, key.size[1], key.size[2]);
    value_cache.require_alias_of(key_cache);
    key_cache.require(!(k_scale.tensor || v_scale.tensor),
                      "takes scales only if it is dequantised from fp8");
    gather.dequantizes = true;
  }

  void run(IndexKind kind, void (*launch)(const Gather&, cudaStream_t)) {
    for (const Arg* arg : {&key, &value, &key_cache, &value_cache, &indices}) {
      arg->require_same_device(key);
    }
    for (const OptionalScale* scale : {&k_scale, &v_scale}) scale->require_same_device(key);
    if (key.tensor.numel() == 0) return;

    const OnDevice device(key);
    gather.indices.fault = fault_record(kind);
    gather.block_size = Divider(std::max<int64_t>(key_cache.size[1], 1));
    if (gather.dequantizes) gather.dtype = key.float_type();
    launch(gather, device.stream);
  }
};

void gather_cache(Tensor key, Tensor value, Tensor key_cache, OptionalTensor value_cache,
                  Tensor block_table, int64_t start, OptionalTensor k_scale,
                  OptionalTensor v_scale) {
  GatherCall call{{"key", key},
                  {"value", value},
                  {"key_cache", key_cache},
                  {"value_cache", values_of(value_cache, key_cache)},
                  {"block_table", block_table},
                  {"k_scale", k_scale},
                  {"v_scale", v_scale}};
  const Arg &cache = call.key_cache, &table = call.indices;
  call.read_rows(kAny);
  call.read_plain_caches(cache.type == ScalarType::Float8_e4m3fn);
  call.gather.indices = table.indices(cache.size[0], /*negative_is_padding=*/false);
  const int64_t tokens = call.key.size[0];
  table.require(
      start >= 0 && start <= kMaxIndex - tokens && start + tokens <= table.size[0] * cache.size[1],
      "does not reach all of the tokens from start on");
  call.gather.by_block = true, call.gather.start = start;
  call.run(IndexKind::kBlock, launch_gather);
}

void gather_slots(Tensor key, Tensor value, Tensor key_cache, OptionalTensor value_cache,
                  Tensor slots, int64_t cache_format, OptionalTensor k_scale,
                  OptionalTensor v_scale) {
  GatherCall call{{"key", key},
                  {"value", value},
                  {"key_cache", key_cache},
                  {"value_cache", values_of(value_cache, key_cache)},
                  {"slots", slots},
                  {"k_scale", k_scale},
                  {"v_scale", v_scale}};
  const Arg& cache = call.key_cache;
  const CacheFormat format = format_of(cache_format);
  const bool is_compact = traits_of(format).is_one_tensor();
  call.indices.require_shape("[tokens]", {kAny});
  call.read_rows(call.indices.size[0]);
  cache.require_format(format);
  is_compact ? call.read_compact_cache(format)
             : call.read_plain_caches(format == CacheFormat::kE4M3);
  call.gather.indices =
      call.indices.indices(cache.size[0] * cache.size[1], /*negative_is_padding=*/true);
  call.run(IndexKind::kGatheredSlot, format == CacheFormat::kInt4 ? launch_int4_gather
                                     : is_compact                 ? launch_compact_gather
                                                                  : launch_gather);
}

// All tensors are [batch, heads, tokens, ...]. Each launch merges one sequence of the batch.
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
  for (const Arg* arg : {&b, &out, &a, &out_lse, &a_lse, &b_lse}) arg->require_same_device(b);
  if (b_tensor.numel() == 0) return;

  const OnDevice device(b);
  for (int64_t sequence = 0; sequence < b.size[0]; ++sequence) {
    const auto start = [&](const Arg& arg) -> void* {
      return static_cast<char*>(arg.tensor.data_ptr()) +
             sequence * arg.stride[0] * arg.tensor.element_size();
    };
    const auto rows = [&](const Arg& arg) {
      return Rows{start(arg), arg.stride_of(2), arg.stride_of(1), arg.stride[3]};
    };
    const auto lse = [&](const Arg& arg) {
      return Lse{static_cast<float*>(start(arg)), arg.stride_of(1), arg.stride_of(2)};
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
  m.impl("gather_slots", TORCH_BOX(&gather_slots));
  m.impl("merge_attention", TORCH_BOX(&merge_attention));
}

}  // namespace kvslice
