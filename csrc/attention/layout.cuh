// What the narrow and the wide code share: their threads, and their tiles in shared memory.
#pragma once

#include <cfloat>

#include "attention/args.h"
#include "formats/compact.cuh"
#include "ptx/mma.cuh"

namespace kvslice {

constexpr int kGroupWarps = 4, kWarpgroup = kGroupWarps * kWarp;
constexpr int kWarpRows = 16, kGroupRows = kGroupWarps * kWarpRows;

// The planner and the attention kernel both ask this, so they agree on whichever code a GPU runs.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif

// A thread block for wide items fills an SM: a pair of warpgroups compute, and a third copies.
constexpr int kPairThreads = 3 * kWarpgroup, kPairBytes = 227 * 1024;

// The most rows of a narrow item: on a GPU that has wgmma for wider ones, and on this GPU.
constexpr int kMaxRowsBesideWgmma = 2 * kWarpRows;
constexpr int kMaxNarrowRows = kHasWgmma ? kMaxRowsBesideWgmma : kGroupRows;

static_assert(kMaxLongHeadRows == kWarpRows);

__device__ constexpr int max_item_rows(int head_size) {
  return head_size > kLongestWholeHead ? kWarpRows : kHasWgmma ? kMaxItemRows : kGroupRows;
}

// Beside each 16 keys of a compact cache, shared memory has their steps and their values' steps.
constexpr int kTileScales = 2 * kMmaKeys;
static_assert(kMmaKeys == kTileTokens);

// The weights of some keys: their sum is `sum` * 2^`row_max`.
struct alignas(8) SoftmaxState {
  float row_max = -FLT_MAX, row_sum = 0;
};

// A tile in shared memory, cut into panels that are 128 bytes wide. Within a panel, the 16-byte
// pieces of a row are permuted by the row's number, so that a column has no bank conflicts. This is
// also the layout that wgmma reads.
template <int kRows>
struct Swizzled {
  static constexpr int kPanelBytes = kRows * kLineBytes, kPanelVectors = kLineBytes / kVectorBytes;

  __device__ static uint32_t offset(uint32_t row, uint32_t vector) {
    return vector / kPanelVectors * kPanelBytes + row * kLineBytes +
           (vector ^ row) % kPanelVectors * kVectorBytes;
  }

  // From the address of piece p, that of piece p + `vectors`. The two must have no bit in common.
  __device__ static uint32_t right_of(uint32_t address, uint32_t vectors) {
    return (address ^ vectors % kPanelVectors * kVectorBytes) +
           vectors / kPanelVectors * kPanelBytes;
  }

  // Given the address of a vector in row r, returns that of the same vector in row r + `rows`. The
  // low three bits of r and `rows` must not overlap.
  __device__ static uint32_t below(uint32_t address, uint32_t rows) {
    return (address ^ rows % 8 * kVectorBytes) + rows * kLineBytes;
  }
};

// One kernel's types and sizes.
template <class Element, int kHeadSize>
struct KernelTraits {
  static constexpr int kSize = kHeadSize, kValueBits = kCompactValueBits<Element>;
  static constexpr bool kIsQuantized = sizeof(Element) == 1, kIsCompact = kValueBits > 0;
  static constexpr bool kIsFp8 = kIsQuantized && !kIsCompact;
  static constexpr int kValuesPerByte = kValueBits == 4 ? 2 : 1;  // Where they are widened.
  static constexpr int kHeadVectors = kSize / kPerVector<Element>;
  static constexpr int kValueVectors = kHeadVectors / kValuesPerByte;

  // What the tensor cores multiply. Every fp8 value and every level is also a float16.
  using Half = std::conditional_t<kIsQuantized, __half, Element>;

  // Four bytes as two words of 16-bit numbers.
  __device__ static Pack<uint32_t, 2> decode_key(uint32_t bytes) {
    if constexpr (kIsFp8) return e4m3_to_half(bytes);
    return {{centered_codes<__half, 8>(__byte_perm(bytes, 0, 0x4140)),
             centered_codes<__half, 8>(__byte_perm(bytes, 0, 0x4342))}};
  }

  // If `kByParity`, the first word has bytes 0 and 2. Otherwise it has bytes 0 and 1.
  template <bool kByParity, class ValueHalf = Half>
  __device__ static Pack<uint32_t, 2> decode_value(uint32_t bytes, int nibble) {
    if constexpr (kIsCompact) {
      return {{centered_codes<ValueHalf, kValueBits>(
                   __byte_perm(bytes, 0, kByParity ? 0x4240 : 0x4140), nibble),
               centered_codes<ValueHalf, kValueBits>(
                   __byte_perm(bytes, 0, kByParity ? 0x4341 : 0x4342), nibble)}};
    } else {
      return e4m3_to_half(kByParity ? __byte_perm(bytes, 0, 0x3120) : bytes);
    }
  }
};

// Within its warpgroup, and read anew at each call. The compiler would otherwise compute every
// address that depends on it once, ahead of the loops, and run out of registers to keep them in.
__device__ inline uint32_t thread_index() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return kHasWgmma ? index % kWarpgroup : index;
}

// This tells the compiler that all lanes agree. It can then keep what follows from the value in
// uniform registers, which spares many instructions and the other registers.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// The thread block's barriers. There is one of the first two kinds for each warpgroup.
enum Barrier { kGroupBarrier = 1, kPingPongBarrier = 4, kPairBarrier = 6 };

// In the comments of `mma`, a lane is 4g + t.
__device__ inline int lane_row() { return thread_index() % kWarp / 4; }
__device__ inline int lane_column() { return thread_index() % 4; }

// The largest over the four lanes that share a row.
__device__ inline float max_across_row(float value) {
  for (int delta : {1, 2}) value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, delta));
  return value;
}

template <int N, int kHalves>
__device__ inline void scale_rows(Accumulator (&sums)[N], const Pack<float, kHalves>& factors) {
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) sums[i / 4].at[i % 4] *= factors.at[i % 4 / 2 % kHalves];
}

template <class T>
__device__ inline T inclusive_warp_sum(T sum) {
  const int lane = thread_index() % kWarp;
#pragma unroll
  for (int delta = 1; delta < kWarp; delta *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, sum, delta);
    if (lane >= delta) sum += earlier;
  }
  return sum;
}

__device__ inline int entry(const BlockTable& table, int request, int column) {
  return table.data[int64_t{request} * table.row + int64_t{column} * table.column];
}

__device__ inline bool is_shared(const WorkItem& item) { return item.first_token < 0; }

__device__ inline float scale_of(const Scale& scale, int kv_head) {
  return scale.data ? scale.data[kv_head * scale.head] : 1;
}

__device__ inline int rows_of(const AttentionArgs& args, const WorkItem& item) {
  return item.tokens * args.group.divisor;
}

}  // namespace kvslice
