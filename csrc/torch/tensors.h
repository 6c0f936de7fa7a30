// These helpers check tensors and describe them for the launchers. Every error names its argument.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include <initializer_list>
#include <iterator>
#include <limits>
#include <optional>
#include <stdexcept>
#include <string>

#include "common/args.h"

namespace kvslice {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

constexpr int64_t kAny = -1;
constexpr int64_t kMaxIndex = std::numeric_limits<int32_t>::max();
constexpr auto kRowsShape = "[tokens, heads, head size]";
constexpr auto kCacheShape = "[blocks, block size, heads, head size]";

inline void require(bool holds, const char* rule) {
  if (!holds) throw std::invalid_argument(std::string("kvslice: ") + rule);
}

inline CacheFormat format_of(int64_t number) {
  require(static_cast<uint64_t>(number) < std::size(kFormats), "cache_format is unknown");
  return static_cast<CacheFormat>(number);
}

// An op receives no `value_cache` if that is `key_cache` itself, as it is in a compact format.
inline const Tensor& values_of(const OptionalTensor& value_cache, const Tensor& key_cache) {
  return value_cache ? *value_cache : key_cache;
}

// Returns the dtype of a cache tensor in this format.
inline ScalarType scalar_type_of(CacheFormat format) {
  if (format == CacheFormat::kFloat32) return ScalarType::Float;
  if (format == CacheFormat::kFloat16) return ScalarType::Half;
  if (format == CacheFormat::kBfloat16) return ScalarType::BFloat16;
  if (format == CacheFormat::kE4M3) return ScalarType::Float8_e4m3fn;
  return format == CacheFormat::kE5M2 ? ScalarType::Float8_e5m2 : ScalarType::Byte;
}

// This pairs a tensor with its name in the op's signature.
struct Arg {
  const char* name;
  const Tensor& tensor;
  torch::headeronly::IntHeaderOnlyArrayRef size = tensor.sizes(), stride = tensor.strides();
  ScalarType type = tensor.scalar_type();

  [[noreturn]] void fail(const std::string& rule) const {
    throw std::invalid_argument(std::string("kvslice: ") + name + " " + rule);
  }

  void require(bool holds, const char* rule) const {
    if (!holds) fail(rule);
  }

  void require_shape(const char* meaning, std::initializer_list<int64_t> shape) const {
    bool fits = size.size() == shape.size();
    for (size_t i = 0; fits && i < shape.size(); ++i) {
      fits = shape.begin()[i] == kAny || shape.begin()[i] == size[i];
    }
    if (!fits)
      fail("must be " + std::string(meaning) + " = " + text(shape) + ", not " + text(size));
  }

  Dtype float_type() const {
    if (type == ScalarType::Half) return Dtype::kHalf;
    if (type == ScalarType::BFloat16) return Dtype::kBfloat16;
    require(type == ScalarType::Float, "must be float16, bfloat16 or float32");
    return Dtype::kFloat;
  }

  bool is_16_bit_float() const { return type == ScalarType::Half || type == ScalarType::BFloat16; }

  // The stride of a dimension of size 1 is arbitrary, and must not spoil the alignment.
  int64_t stride_of(int dim) const { return size[dim] == 1 ? 0 : stride[dim]; }

  Rows rows() const { return {tensor.data_ptr(), stride_of(0), stride_of(1), stride[2]}; }

  int64_t vector_elements() const { return kVectorBytes / tensor.element_size(); }

  // Describes a [blocks, block size, heads, head size] tensor.
  Cache flash_cache() const {
    return {tensor.data_ptr(), stride_of(0),
            stride_of(2),      vector_elements() * stride[3],
            stride[3],         vector_elements() * stride_of(1),
            stride_of(1)};
  }

  // Returns whether each head is dense, and starts at a multiple of `bytes`.
  bool has_aligned_heads(int64_t bytes) const {
    const int last = size.size() - 1;
    uint64_t bits = reinterpret_cast<uintptr_t>(tensor.data_ptr());
    for (int dim = 0; dim < last; ++dim) bits |= stride_of(dim) * tensor.element_size();
    return stride[last] == 1 && bits % bytes == 0;
  }

  // Checks a [tokens, heads, head size] tensor that goes into a compact cache, or comes out of one.
  void require_compact_rows() const {
    require(is_16_bit_float(), "must be float16 or bfloat16 for a compact cache");
    require(has_aligned_heads(kVectorBytes), "must have dense heads that are aligned to 16 bytes");
  }

  // vLLM allocates an fp8 cache as bytes, so uint8 is accepted for those formats too.
  void require_format(CacheFormat format) const {
    const bool is_fp8 = traits_of(format).codec == CodecKind::kFp8;
    require(type == scalar_type_of(format) || (is_fp8 && type == ScalarType::Byte),
            "must have the dtype of its cache format, or uint8 for fp8");
  }

  // Describes a [blocks, block size, heads, token bytes] tensor in a compact format.
  CompactCache compact_cache(CacheFormat format, int64_t heads, int64_t head_size) const {
    require_shape("[blocks, block size, heads, token bytes]", {kAny, kAny, heads, kAny});
    const FormatTraits traits = traits_of(format);
    require(traits.takes_head_size(head_size), "must be for heads of 64, 128 or 256 to be compact");
    const CompactTile tile{static_cast<int>(head_size), traits.value_bits};
    require(type == ScalarType::Byte && size[3] == traits.token_bytes(head_size),
            "must be uint8, with its compact format's bytes for each token");
    if (size[1] % traits.tile_tokens || size[1] * size[3] > kMaxIndex) {
      fail("must have blocks of a size that " + std::to_string(traits.tile_tokens) + " divides");
    }
    const uint64_t starts =
        reinterpret_cast<uintptr_t>(tensor.data_ptr()) | stride_of(0) | stride_of(2);
    require(
        !tensor.numel() || (stride[3] == 1 && stride[1] == size[3] && starts % kVectorBytes == 0),
        "must hold each head of a block in one run that is aligned to 16 bytes");
    return {static_cast<char*>(tensor.data_ptr()), stride_of(0), stride_of(2), tile};
  }

  // A compact cache holds both the keys and the values.
  void require_alias_of(const Arg& keys) const {
    require(tensor.data_ptr() == keys.tensor.data_ptr() && size.equals(keys.size) &&
                stride.equals(keys.stride),
            "must be key_cache itself in a compact format");
  }

  // The caller sets the result's fault record, after it has checked all the arguments.
  Indices indices(int64_t limit, bool negative_is_padding) const {
    require_shape("[tokens]", {kAny});
    require(type == ScalarType::Long || type == ScalarType::Int, "must be int64 or int32");
    require(size[0] <= kMaxIndex && limit <= kMaxIndex, "is limited to 2^31 entries and targets");
    return {tensor.data_ptr(),       stride[0], type == ScalarType::Long, negative_is_padding,
            static_cast<int>(limit), nullptr};
  }

  Scale scale(int64_t heads) const {
    require(type == ScalarType::Float, "must be float32");
    const bool per_head = tensor.numel() != 1;
    require(!per_head || (size.size() == 1 && size[0] == heads),
            "must hold one value, or one for each KV head");
    return {static_cast<const float*>(tensor.data_ptr()), per_head ? stride[0] : 0};
  }

  // Devices are checked last, so that a machine without a GPU can test all the other checks.
  void require_same_device(const Arg& other) const {
    if (!tensor.is_cuda() || tensor.get_device_index() != other.tensor.get_device_index()) {
      fail("must be on the same CUDA device as the other tensors");
    }
  }

  template <class Sizes>
  static std::string text(const Sizes& sizes) {
    std::string joined;
    for (int64_t n : sizes) {
      joined += (joined.empty() ? "" : ", ") + (n == kAny ? "any" : std::to_string(n));
    }
    return "[" + joined + "]";
  }
};

// An absent scale means 1.
struct OptionalScale {
  const char* name;
  const OptionalTensor& tensor;

  Scale scale(int64_t heads) const { return tensor ? Arg{name, *tensor}.scale(heads) : Scale{}; }

  void require_same_device(const Arg& other) const {
    if (tensor) Arg{name, *tensor}.require_same_device(other);
  }
};

// This makes a tensor's device the current one, and holds torch's current stream on it.
struct OnDevice {
  torch::stable::accelerator::DeviceGuard guard;
  cudaStream_t stream;

  explicit OnDevice(const Arg& arg) : guard(arg.tensor.get_device_index()) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(arg.tensor.get_device_index(),
                                                              reinterpret_cast<void**>(&stream)));
  }
};

}  // namespace kvslice
