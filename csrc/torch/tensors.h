// Checks tensors and describes them for the launchers. Every error names its argument.
#pragma once

#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/tensor.h>

#include <initializer_list>
#include <limits>
#include <optional>
#include <stdexcept>
#include <string>

#include "common/args.h"

namespace kvslice {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;

constexpr int64_t kAny = -1;
constexpr int64_t kMaxIndex = std::numeric_limits<int32_t>::max();

// A tensor and its name in the op's signature.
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
  int64_t step(int dim) const { return size[dim] == 1 ? 0 : stride[dim]; }

  Rows rows() const { return {tensor.data_ptr(), step(0), step(1), stride[2]}; }

  int64_t piece() const { return kPieceBytes / tensor.element_size(); }

  // Of a [blocks, block size, heads, head size] tensor.
  Cache flash_cache() const {
    return {tensor.data_ptr(), step(0),           step(2), piece() * stride[3],
            stride[3],         piece() * step(1), step(1)};
  }

  // Whether each head is dense, and starts at a multiple of `bytes`.
  bool has_aligned_heads(int64_t bytes) const {
    const int last = size.size() - 1;
    uint64_t bits = reinterpret_cast<uintptr_t>(tensor.data_ptr());
    for (int dim = 0; dim < last; ++dim) bits |= step(dim) * tensor.element_size();
    return stride[last] == 1 && bits % bytes == 0;
  }

  // Of a [tokens, heads, head size] tensor that goes into a compact cache, or comes out of one.
  void require_compact_rows() const {
    require(is_16_bit_float(), "must be float16 or bfloat16 for a compact cache");
    require(has_aligned_heads(kPieceBytes), "must have dense heads that are aligned to 16 bytes");
  }

  // Of a [blocks, block size, heads, token bytes] tensor. Its last size tells the format.
  CompactCache compact_cache(int64_t heads, int64_t head_size) const {
    require_shape("[blocks, block size, heads, token bytes]", {kAny, kAny, heads, kAny});
    require(head_size == 64 || head_size == 128 || head_size == 256,
            "must be for heads of 64, 128 or 256 to be compact");
    const CompactTile tile{static_cast<int>(head_size), size[3] > 2 * head_size ? 8 : 4};
    require(type == ScalarType::Byte && size[3] == tile.token_bytes(),
            "must be uint8, with a compact format's bytes for each token");
    require(size[1] % kTileTokens == 0 && size[1] * size[3] <= kMaxIndex,
            "must have blocks of a size that 16 divides");
    const uint64_t starts = reinterpret_cast<uintptr_t>(tensor.data_ptr()) | step(0) | step(2);
    require(
        !tensor.numel() || (stride[3] == 1 && stride[1] == size[3] && starts % kPieceBytes == 0),
        "must hold each head of a block in one run that is aligned to 16 bytes");
    return {static_cast<char*>(tensor.data_ptr()), step(0), step(2), tile};
  }

  // A compact cache holds both the keys and the values.
  void require_alias_of(const Arg& keys) const {
    require(tensor.data_ptr() == keys.tensor.data_ptr() && size.equals(keys.size) &&
                stride.equals(keys.stride),
            "must be key_cache itself in a compact format");
  }

  // Its fault record is left for the caller to fill in, once all arguments have been checked.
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
  void require_beside(const Arg& other) const {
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

// A scale that may be absent, which stands for 1.
struct OptionalScale {
  const char* name;
  const std::optional<Tensor>& tensor;
  int64_t heads;
  Scale scale = tensor ? Arg{name, *tensor}.scale(heads) : Scale{};

  void require_beside(const Arg& other) const {
    if (tensor) Arg{name, *tensor}.require_beside(other);
  }
};

// Makes a tensor's device the current one, and knows torch's stream there.
struct OnDevice {
  torch::stable::accelerator::DeviceGuard guard;
  cudaStream_t stream;

  explicit OnDevice(const Arg& arg) : guard(arg.tensor.get_device_index()) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(arg.tensor.get_device_index(),
                                                              reinterpret_cast<void**>(&stream)));
  }
};

}  // namespace kvslice
