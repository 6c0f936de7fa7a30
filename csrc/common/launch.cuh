// These helpers launch kernels, and test whether tensors are aligned for vectorised access.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "common/memory.cuh"

namespace kvslice {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // Clear the error, or torch would report it again for its own next launch.
  throw std::runtime_error(std::string("kvslice: CUDA error: ") + cudaGetErrorString(error));
}

inline int current_device() {
  int device;
  check(cudaGetDevice(&device));
  return device;
}

// Sets the dynamic shared memory of `kKernel` on this device, and returns whether the kernel
// supports PDL there. The compute capability does not tell, because the device may be running PTX
// that was compiled for an older one.
template <auto kKernel, int kSharedBytes>
bool prepare() {
  thread_local int known_device = -1;
  thread_local bool has_pdl = false;
  const int device = current_device();
  if (device != known_device) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, kKernel));
    if (kSharedBytes) {
      check(
          cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
    }
    has_pdl = attributes.ptxVersion >= 90;
    known_device = device;
  }
  return has_pdl;
}

// With `kUsesPdl`, the kernel may start before the previous one ends, and must call `pdl_wait`.
template <auto kKernel, int kSharedBytes = 0, bool kUsesPdl = true, class... Args>
void launch(dim3 blocks, int threads, cudaStream_t stream, const Args&... args) {
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const unsigned attributes = prepare<kKernel, kSharedBytes>() && kUsesPdl;
  const cudaLaunchConfig_t config{blocks, dim3(threads), kSharedBytes,
                                  stream, &overlap,      attributes};
  check(cudaLaunchKernelEx(&config, kKernel, args...));
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int value;
  check(cudaDeviceGetAttribute(&value, attribute, current_device()));
  return value;
}

// Calls `visit` with the size as a compile-time constant.
template <class Visit>
void with_head_size(int size, Visit visit) {
  if (size == 64) return visit(std::integral_constant<int, 64>{});
  if (size == 128) return visit(std::integral_constant<int, 128>{});
  if (size == 256) return visit(std::integral_constant<int, 256>{});
  throw std::invalid_argument("kvslice: head_size must be 64, 128 or 256");
}

// Launches `kKernel(first, grid, rest...)` with one thread for each column of each token.
template <auto kKernel, class First, class... Rest>
void launch_per_token(int64_t tokens, int64_t width, cudaStream_t stream, const First& first,
                      const Rest&... rest) {
  const int64_t span = std::clamp<int64_t>((int64_t{1} << 30) / width, 1, tokens);
  const TokenGrid grid{Divider(width), static_cast<uint32_t>(span), static_cast<uint32_t>(tokens)};
  launch<kKernel>(dim3(ceil_div(span * width, kTokenGridThreads), ceil_div(tokens, span)),
                  kTokenGridThreads, stream, first, grid, rest...);
}

// Returns whether every address that these strides reach from `data` is aligned for an access of
// `count` elements.
inline bool aligned(const void* data, std::initializer_list<int64_t> strides, int count,
                    int element_bytes) {
  uint64_t bits = reinterpret_cast<uintptr_t>(data);
  for (int64_t stride : strides) bits |= stride * element_bytes;
  return bits % std::min(count * element_bytes, kVectorBytes) == 0;
}

// Returns whether a head's elements can be accessed `count` at a time.
inline bool is_vectorizable(const Rows& rows, int head_size, int count, int element_bytes) {
  return rows.dim == 1 && head_size % count == 0 &&
         aligned(rows.data, {rows.token, rows.head}, count, element_bytes);
}

inline bool is_vectorizable(const Cache& cache, int count, int element_bytes) {
  return cache.dim_lo == 1 &&
         aligned(cache.data, {cache.block, cache.head, cache.dim_hi, cache.slot_hi, cache.slot_lo},
                 count, element_bytes);
}

inline bool is_vectorizable(const Side& side, int count, int row_bytes, int cache_bytes) {
  return is_vectorizable(side.rows, side.head_size, count, row_bytes) &&
         is_vectorizable(side.cache, count, cache_bytes);
}

}  // namespace kvslice
