// The narrow and the wide code share these thread layouts and shared-memory tiles.
#pragma once

#include <algorithm>
#include <cfloat>

#include "attention/args.h"
#include "formats/compact.cuh"
#include "ptx/mma.cuh"

namespace kvslice {

constexpr int kGroupWarps = 4, kWarpgroup = kGroupWarps * kWarp;
constexpr int kWarpRows = 16, kGroupRows = kGroupWarps * kWarpRows;

// The planner and the attention kernel both read this constant, so they agree on whether wide items
// exist, whichever binary or PTX the GPU runs.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif

// A thread block for wide items fills an SM. It has two consumer warpgroups and one producer.
constexpr int kPairThreads = 3 * kWarpgroup, kPairBytes = 227 * 1024;

// A narrow item has at most 32 rows on a GPU with wgmma, where larger items are wide. On other GPUs
// it has at most 64.
constexpr int kMaxRowsBesideWgmma = 2 * kWarpRows;
constexpr int kMaxNarrowRows = kHasWgmma ? kMaxRowsBesideWgmma : kGroupRows;

static_assert(kMaxLongHeadRows == kWarpRows);

__device__ constexpr int max_item_rows(int head_size) {
  return head_size > kLongestWholeHead ? kWarpRows : kHasWgmma ? kMaxItemRows : kGroupRows;
}

// In a narrow item on kvslice_int4, a warp has only 8 rows. That leaves enough registers for a
// third warpgroup on each SM.
constexpr int kInt4WarpRows = kWarpRows / 2, kMaxInt4Rows = kGroupWarps * kInt4WarpRows;
static_assert(kMaxInt4Rows <= kMaxNarrowRows);

// For every 16 keys of a compact cache, shared memory holds 16 key scales and 16 value scales.
constexpr int kTileScales = 2 * kMmaKeys;
static_assert(kMmaKeys == kTileTokens);

// Returns the place in shared memory of a tile's scale `i`. Two keys' scales are followed by those
// of their values, so that a lane reads all four at once.
__device__ inline uint32_t scale_place(uint32_t i) {
  return i % kMmaKeys / 2 * 4 + i / kMmaKeys * 2 + i % 2;
}

// This is one row's online softmax state. The row's weights add up to `row_sum` * 2^`row_max`.
struct alignas(8) SoftmaxState {
  float row_max = -FLT_MAX, row_sum = 0;
};

// This addresses a tile in shared memory with the swizzle that wgmma reads. The tile is cut into
// panels that are 128 bytes wide, unless its rows have only 64. Within a panel, the index of each
// 16-byte vector is XORed with the number of its line of 128 bytes, so that reading a column causes
// no bank conflicts.
template <int kRows, int kWidth = kLineBytes>
struct Swizzled {
  static constexpr int kRowBytes = std::min(kWidth, kLineBytes), kLineRows = kLineBytes / kRowBytes;
  static constexpr int kPanelBytes = kRows * kRowBytes, kPanelVectors = kRowBytes / kVectorBytes;

  __device__ static uint32_t offset(uint32_t row, uint32_t vector) {
    return vector / kPanelVectors * kPanelBytes + row * kRowBytes +
           (vector ^ row / kLineRows) % kPanelVectors * kVectorBytes;
  }

  // Given the address of vector v, returns that of vector v + `vectors` in the same row. The bits
  // of v and `vectors` must not overlap.
  __device__ static uint32_t right_of(uint32_t address, uint32_t vectors) {
    return (address ^ vectors % kPanelVectors * kVectorBytes) +
           vectors / kPanelVectors * kPanelBytes;
  }

  // Given the address of a vector in row r, returns that of the same vector in row r + `rows`. The
  // low three bits of r and `rows` must not overlap.
  __device__ static uint32_t below(uint32_t address, uint32_t rows) {
    return (address ^ rows % 8 / kLineRows * kVectorBytes) + rows * kRowBytes;
  }
};

// These are the types and sizes of one instance of the attention kernel.
template <class Element, int kHeadSize>
struct KernelTraits {
  static constexpr int kSize = kHeadSize, kValueBits = kCompactValueBits<Element>;
  static constexpr bool kIsQuantized = sizeof(Element) == 1, kIsCompact = kValueBits > 0;
  static constexpr bool kHasCenters = false;
  // If this is set, each warp of a narrow item may have rows of its own.
  static constexpr bool kHasFourRowGroups = !kHasWgmma;
  static constexpr bool kIsRotated = kIsCompact;  // The sums of the values must be rotated back.
  static constexpr bool kIsFp8 = kIsQuantized && !kIsCompact;
  // This applies only to quantised caches.
  static constexpr int kValuesPerByte = kValueBits == 4 ? 2 : 1;
  static constexpr int kHeadVectors = kSize / kPerVector<Element>;
  static constexpr int kValueVectors = kHeadVectors / kValuesPerByte;

  // The tensor cores multiply this type. float16 holds every fp8 value and centred code exactly.
  using Half = std::conditional_t<kIsQuantized, __half, Element>;

  // Converts four bytes of a key into two words of float16 pairs.
  __device__ static Pack<uint32_t, 2> decode_key(uint32_t bytes) {
    if constexpr (kIsFp8) return e4m3_to_half(bytes);
    return {{centered_codes<__half, 8>(__byte_perm(bytes, 0, 0x4140)),
             centered_codes<__half, 8>(__byte_perm(bytes, 0, 0x4342))}};
  }

  // Converts four bytes of a value in the same way. With `kByParity`, the first word gets bytes 0
  // and 2. Otherwise it gets bytes 0 and 1.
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

// Returns the thread's index within its warpgroup.
__device__ inline uint32_t thread_index() {
  return kHasWgmma ? unhoisted_thread() % kWarpgroup : unhoisted_thread();
}

// This tells the compiler that the value is warp-uniform. It can then keep derived values in
// uniform registers, which saves instructions and ordinary registers.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// These are the named barriers. Each warpgroup has its own group barrier and ping-pong barrier.
enum Barrier { kGroupBarrier = 1, kPingPongBarrier = 4, kPairBarrier = 6, kBlockBarrier = 7 };

// These return g and t, where the lane is 4g + t, as in the comment on `mma`.
__device__ inline int lane_row() { return thread_index() % kWarp / 4; }
__device__ inline int lane_column() { return thread_index() % 4; }

// Returns the maximum over the four lanes that share a row.
__device__ inline float max_across_row(float value) {
  for (int delta : {1, 2}) value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, delta));
  return value;
}

// If `kUsed` is 1, rows 8 to 15 are left alone. Otherwise a single factor scales both halves.
template <int kUsed = 2, int N, int kHalves>
__device__ inline void scale_rows(Accumulator (&sums)[N], const Pack<float, kHalves>& factors) {
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) {
    if (i % 4 / 2 < kUsed) sums[i / 4].at[i % 4] *= factors.at[i % 4 / 2 % kHalves];
  }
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

__device__ inline bool is_shared(const WorkItem& item) { return item.first_token < 0; }

// On kvslice_int4, an item's keys before this one are read from codes.
__device__ inline int boundary_of(const WorkItem& item) {
  return is_shared(item) ? item.end : min(max(item.boundary, item.begin), item.end);
}

__device__ inline float scale_of(const Scale& scale, int kv_head) {
  return scale.data ? scale.data[kv_head * scale.head] : 1;
}

__device__ inline int rows_of(const AttentionArgs& args, const WorkItem& item) {
  return item.tokens * args.group.divisor;
}

}  // namespace kvslice
