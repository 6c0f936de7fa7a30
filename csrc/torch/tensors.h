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
