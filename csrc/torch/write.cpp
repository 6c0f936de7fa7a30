// This file implements the write ops on CUDA. vllm_kvslice/ops has their schemas and references.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>

#include "faults.h"
#include "tensors.h"

namespace kvslice {
namespace {

constexpr int64_t kMaxRowElements = 1 << 28;

// This checks the arguments that all writes share, and launches the kernel.
struct WriteCall {
  Arg key, value, key_cache, value_cache, slots, k_scale, v_scale;
  Write write{};

  WriteCall(const Tensor& k, const Tensor& v, const Tensor& k_cache, const OptionalTensor& v_cache,
            const Tensor& slot_mapping, int64_t cache_format, const Tensor& ks, const Tensor& vs)
      : key{"key", k},
        value{"value", v},
        key_cache{"key_cache", k_cache},
        value_cache{"value_cache", values_of(v_cache, k_cache)},
        slots{"slot_mapping", slot_mapping},
        k_scale{"k_scale", ks},
        v_scale{"v_scale", vs} {
    write.format = format_of(cache_format);
    require(write.format != CacheFormat::kInt4, "kvslice_int4 is written by encode_tiles");
    slots.require_shape("[tokens]", {kAny});
    key.require_shape(kRowsShape, {kAny, kAny, kAny});
    value.require_shape(kRowsShape, {kAny, key.size[1], kAny});
    write.dtype = key.float_type();
    value.require(value.type == key.type, "must have key's dtype");
    write.tokens = slots.size[0];
    write.heads = key.size[1];
    write.key = side(key, key_cache, k_scale);
    write.value = side(value, value_cache, v_scale);
    if (write.codec() != CodecKind::kCompact) return;
    value.require_shape(kRowsShape, {kAny, key.size[1], key.size[2]});
    write.compact = key_cache.compact_cache(write.format, write.heads, key.size[2]);
    value_cache.require_alias_of(key_cache);
  }

  Side side(const Arg& rows, const Arg& cache, const Arg& scale) const {
    rows.require(rows.size[0] >= slots.size[0], "has fewer rows than slot_mapping has slots");
    rows.require(rows.size[1] * rows.size[2] <= kMaxRowElements,
                 "is limited to 2^28 elements a row");
    Side side{rows.rows(), {}, {}, static_cast<int>(rows.size[2])};
    cache.require_format(write.format);
    if (write.codec() == CodecKind::kCopy) {
      cache.require(cache.type == key.type, "must have key's dtype unless kv_cache_dtype is fp8");
    } else if (write.codec() == CodecKind::kFp8) {
      side.scale = scale.scale(write.heads);
    } else {
      rows.require_compact_rows();
    }
    return side;
  }

  void read_flash_layout() {
    if (write.codec() == CodecKind::kCompact)
      return read_slots(key_cache.size[0], key_cache.size[1]);
    key_cache.require_shape(kCacheShape, {kAny, kAny, write.heads, key.size[2]});
    const int64_t blocks = key_cache.size[0], block_size = key_cache.size[1];
    value_cache.require_shape(kCacheShape, {blocks, block_size, write.heads, value.size[2]});
    write.key.cache = key_cache.flash_cache();
    write.value.cache = value_cache.flash_cache();
    read_slots(blocks, block_size);
  }

  void read_paged_layout(bool interleaved) {
    const Arg &k = key_cache, &v = value_cache;
    const int64_t x = k.vector_elements(), size = value.size[2];
    if (key.size[2] % x)
      key.fail("must have a head size that x = " + std::to_string(x) + " divides");
    k.require_shape("[blocks, heads, head size / x, block size, x]",
                    {kAny, write.heads, key.size[2] / x, kAny, x});
    const int64_t blocks = k.size[0], block_size = k.size[3];
    write.key.cache = {k.tensor.data_ptr(), k.stride_of(0),     k.stride_of(1), k.stride_of(2),
                       k.stride[4],         x * k.stride_of(3), k.stride_of(3)};

    v.require(!interleaved || block_size % x == 0,
              "needs a block size that x divides to interleave");
    int64_t dim, slot_hi, slot_lo;
    if (interleaved && v.size.size() == 5) {
      v.require_shape("[blocks, heads, block size / x, head size, x]",
                      {blocks, write.heads, block_size / x, size, x});
      dim = v.stride_of(3), slot_hi = v.stride_of(2), slot_lo = v.stride[4];
    } else {
      v.require_shape("[blocks, heads, head size, block size]",
                      {blocks, write.heads, size, block_size});
      dim = v.stride_of(2), slot_hi = x * v.stride[3], slot_lo = v.stride[3];
      if (interleaved) {  // vLLM passes the plain shape, but reads the bytes as interleaved.
        v.require(slot_lo == 1 && (size == 1 || dim == block_size),
                  "must have dense heads to be interleaved in four dimensions");
        dim = x, slot_hi = size * x;
      }
    }
    write.value.cache = {
        v.tensor.data_ptr(), v.stride_of(0), v.stride_of(1), x * dim, dim, slot_hi, slot_lo};
    read_slots(blocks, block_size);
  }

  void read_slots(int64_t blocks, int64_t block_size) {
    write.slots = slots.indices(blocks * block_size, /*negative_is_padding=*/true);
    write.block_size = Divider(block_size ? block_size : 1);
  }

  void require_one_device() const {
    for (const Arg* arg : {&key, &value, &key_cache, &value_cache, &slots})
      arg->require_same_device(key);
    if (!write.key.scale.data) return;  // As in vLLM, only fp8 reads the scales.
    for (const Arg* arg : {&k_scale, &v_scale}) arg->require_same_device(key);
  }

  void run() {
    for (const Arg* rows : {&key, &value}) rows->require(rows->size[2] > 0, "has a head size of 0");
    require_one_device();
    if (write.tokens == 0 || write.heads == 0) return;
    const OnDevice device(key);
    write.slots.fault = fault_record(IndexKind::kSlot);
    if (write.codec() == CodecKind::kCompact) return launch_compact_write(write, device.stream);
    OptionalTensor scratch;
    if (const int64_t count = write_scratch(write)) {
      scratch = torch::stable::new_empty(slots.tensor, {count}, ScalarType::Int);
    }
    launch_write(write, scratch ? static_cast<int32_t*>(scratch->data_ptr()) : nullptr,
                 device.stream);
  }
};

void reshape_and_cache(Tensor key, Tensor value, Tensor key_cache, OptionalTensor value_cache,
                       Tensor slot_mapping, int64_t cache_format, Tensor k_scale, Tensor v_scale,
                       bool interleaved_v) {
  WriteCall call(key, value, key_cache, value_cache, slot_mapping, cache_format, k_scale, v_scale);
  call.read_paged_layout(interleaved_v);
  call.run();
}

void reshape_and_cache_flash(Tensor key, Tensor value, Tensor key_cache, OptionalTensor value_cache,
                             Tensor slot_mapping, int64_t cache_format, Tensor k_scale,
                             Tensor v_scale) {
  WriteCall call(key, value, key_cache, value_cache, slot_mapping, cache_format, k_scale, v_scale);
  call.read_flash_layout();
  call.run();
}

void rope_and_cache(Tensor out_tensor, Tensor query_tensor, Tensor key, Tensor value,
                    Tensor key_cache, OptionalTensor value_cache, Tensor slot_mapping,
                    int64_t cache_format, Tensor k_scale, Tensor v_scale, OptionalTensor positions,
                    Tensor cos_sin_cache, bool is_neox, OptionalTensor q_weight,
                    OptionalTensor k_weight, double epsilon, OptionalTensor q_scale) {
  WriteCall call(key, value, key_cache, value_cache, slot_mapping, cache_format, k_scale, v_scale);
  call.read_flash_layout();
  const Arg out{"out", out_tensor}, query{"query", query_tensor};
  const Arg table{"cos_sin_cache", cos_sin_cache};
  const int64_t tokens = call.key.size[0], heads = call.write.heads, size = call.key.size[2];

  call.key.require(call.write.dtype != Dtype::kFloat, "must be float16 or bfloat16");
  call.value.require_shape(kRowsShape, {tokens, heads, size});
  query.require_shape(kRowsShape, {tokens, kAny, size});
  query.require(query.type == call.key.type, "must have key's dtype");
  query.require(heads > 0 && query.size[1] > 0 && query.size[1] % heads == 0,
                "must have a multiple of key's heads");
  out.require_shape(kRowsShape, {tokens, query.size[1], size});
  out.require(out.type == (q_scale ? ScalarType::Float8_e4m3fn : query.type),
              "must be float8_e4m3fn with q_scale, and have query's dtype without");
  table.require_shape("[positions, rotary dim]", {positions ? kAny : tokens, kAny});
  table.require(table.type == query.type && cos_sin_cache.is_contiguous() && table.size[1] <= size,
                "must be contiguous, of query's dtype, and no wider than a head");
  Rope rope{query.rows(),
            out.rows(),
            {},
            {},
            cos_sin_cache.data_ptr(),
            nullptr,
            nullptr,
            static_cast<float>(epsilon),
            static_cast<int>(tokens),
            static_cast<int>(query.size[1]),
            static_cast<int>(table.size[1]),
            is_neox};

  const auto weight = [&](const Arg& arg) {
    arg.require_shape("[head size]", {size});
    arg.require(arg.type == query.type && arg.tensor.is_contiguous(),
                "must be contiguous and of query's dtype");
    arg.require_same_device(call.key);
    return arg.tensor.data_ptr();
  };
  rope.positions.limit = tokens;
  if (positions) {
    const Arg arg{"positions", *positions};
    arg.require_shape("[tokens]", {tokens});
    rope.positions = arg.indices(table.size[0], /*negative_is_padding=*/false);
    arg.require_same_device(call.key);
  }
  if (q_weight) rope.query_weight = weight({"q_weight", *q_weight});
  if (k_weight) rope.key_weight = weight({"k_weight", *k_weight});
  if (q_scale) {
    const Arg scale{"q_scale", *q_scale};
    scale.require(call.write.codec() != CodecKind::kCompact, "must be None for a compact cache");
    rope.out_scale = scale.scale(heads);
    scale.require_same_device(call.key);
  }
  call.require_one_device();
  for (const Arg* arg : {&out, &query, &table}) arg->require_same_device(call.key);
  if (tokens == 0) return;

  const OnDevice device(query);
  rope.positions.fault = fault_record(IndexKind::kPosition);
  call.write.slots.fault = fault_record(IndexKind::kSlot);
  launch_rope_write(rope, call.write, device.stream);
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(kvslice, CUDA, m) {
  m.impl("reshape_and_cache", TORCH_BOX(&reshape_and_cache));
  m.impl("reshape_and_cache_flash", TORCH_BOX(&reshape_and_cache_flash));
  m.impl("rope_and_cache", TORCH_BOX(&rope_and_cache));
}

}  // namespace kvslice
