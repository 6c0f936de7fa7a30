// How a thread block of the attention kernel divides its threads and its shared memory.
#pragma once

#include <cfloat>

#include "attention/args.h"
#include "formats/compact.cuh"
#include "ptx/mma.cuh"

namespace kvslice {

// A thread block is one warpgroup, and two fit on an SM. One computes while the other waits.
constexpr int kAttentionWarps = 4, kAttentionThreads = kAttentionWarps * kWarp;
constexpr int kStages = 3, kStageBytes = 32 * 1024;
constexpr int kWarpRows = 16, kBlockRows = kAttentionWarps * kWarpRows, kItemsAtOnce = 24;

// The planner and the attention kernel both ask this, so they agree on whichever code a GPU runs.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif

// Where there is wgmma, it takes the items with more rows than this.
constexpr int kMostMmaRows = kHasWgmma ? 2 * kWarpRows : kBlockRows;

__device__ constexpr int max_item_rows(int head_size) {
  return kHasWgmma && head_size <= 128 ? kMaxItemRows : kBlockRows;
}

// The weights of some keys: their sum is `sum` * 2^`top`.
struct alignas(8) Weight {
  float top = -FLT_MAX, sum = 0;
};

struct SharedMemory {
  char stages[kStages][kStageBytes];
  WorkItem items[kItemsAtOnce];
  // For the end of the current item. They wait here because the registers are full.
  Member members[kMaxItemRows];
  float value_scale;
  Weight weights[kAttentionWarps][kWarpRows];
};
static_assert(sizeof(SharedMemory) <= 99 * 1024, "sm_86 gives a thread block no more");

__device__ inline SharedMemory& shared_memory() {
  return *reinterpret_cast<SharedMemory*>(dynamic_shared_memory());
}

// A stage of a compact cache also has, for each 16 keys, their steps and then their values' steps.
// Hopper has room for those after `SharedMemory`. Other GPUs give up their last stage for them.
constexpr int kTileSteps = 2 * kMmaKeys, kStageSteps = 16 * kTileSteps;
constexpr int kStepBytes = kStages * kStageSteps * sizeof(float);
static_assert(kMmaKeys == kTileTokens && sizeof(SharedMemory) + kStepBytes <= 113 * 1024);

__device__ inline float* steps_of_stage(int buffer) {
  char* const steps = kHasWgmma ? dynamic_shared_memory() + sizeof(SharedMemory)
                                : shared_memory().stages[kStages - 1];
  return reinterpret_cast<float*>(steps) + buffer * kStageSteps;
}

// A tile in shared memory, cut into panels that are 128 bytes wide. Within a panel, the 16-byte
// pieces of a row are permuted by the row's number, so that a column has no bank conflicts. This is
// also the layout that wgmma reads.
template <int kRows>
struct Swizzled {
  static constexpr int kPanelBytes = kRows * kLineBytes, kPanelPieces = kLineBytes / kPieceBytes;

  __device__ static uint32_t offset(uint32_t row, uint32_t piece) {
    return piece / kPanelPieces * kPanelBytes + row * kLineBytes +
           (piece ^ row) % kPanelPieces * kPieceBytes;
  }

  // From the address of piece p, that of piece p + `pieces`. The two must have no bit in common.
  __device__ static uint32_t right_of(uint32_t address, uint32_t pieces) {
    return (address ^ pieces % kPanelPieces * kPieceBytes) + pieces / kPanelPieces * kPanelBytes;
  }
};

// One kernel's types and sizes. A row of a stage holds a key and then its value, as cached.
template <class Element, int kHeadSize>
struct Format {
  static constexpr int kSize = kHeadSize, kValueBits = kCompactValueBits<Element>;
  static constexpr bool kIsWidened = sizeof(Element) == 1, kIsCompact = kValueBits > 0;
  static constexpr bool kIsFp8 = kIsWidened && !kIsCompact;
  static constexpr int kValuesPerByte = kValueBits == 4 ? 2 : 1;  // Where they are widened.
  static constexpr int kHeadPieces = kSize / kPiece<Element>;
  static constexpr int kValuePieces = kHeadPieces / kValuesPerByte;
  static constexpr int kBuffers = kIsCompact && !kHasWgmma ? kStages - 1 : kStages;
  static constexpr int kStageKeys = kStageBytes / (2 * kHeadPieces * kPieceBytes);

  // What the tensor cores multiply. Every fp8 value and every level is also a float16. A weight
  // times a value's step needs the range of bfloat16, which holds the levels too.
  using KeyHalf = std::conditional_t<kIsWidened, __half, Element>;
  using ValueHalf = std::conditional_t<kIsCompact, __nv_bfloat16, KeyHalf>;
  using Stage = Swizzled<kStageKeys>;

  // Four bytes as two words of 16-bit numbers.
  __device__ static Pack<uint32_t, 2> widen_key(uint32_t bytes) {
    if constexpr (kIsFp8) return widen_e4m3(bytes);
    return {{levels<__half, 8>(__byte_perm(bytes, 0, 0x4140)),
             levels<__half, 8>(__byte_perm(bytes, 0, 0x4342))}};
  }

  // If `kByParity`, the first word has bytes 0 and 2. Otherwise it has bytes 0 and 1.
  template <bool kByParity>
  __device__ static Pack<uint32_t, 2> widen_value(uint32_t bytes, int nibble) {
    if constexpr (kIsCompact) {
      return {{levels<ValueHalf, kValueBits>(__byte_perm(bytes, 0, kByParity ? 0x4240 : 0x4140),
                                             nibble),
               levels<ValueHalf, kValueBits>(__byte_perm(bytes, 0, kByParity ? 0x4341 : 0x4342),
                                             nibble)}};
    } else {
      return widen_e4m3(kByParity ? __byte_perm(bytes, 0, 0x3120) : bytes);
    }
  }
};

// In the comments of `mma`, a lane is 4g + t.
__device__ inline int lane_row() { return thread_index() % kWarp / 4; }
__device__ inline int lane_column() { return thread_index() % 4; }

template <class T>
__device__ inline T inclusive_warp_sum(T sum) {
  const int lane = thread_index() % kWarp;
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, sum, step);
    if (lane >= step) sum += earlier;
  }
  return sum;
}

__device__ inline int own_kv_head() { return blockIdx.x; }
__device__ inline int own_partition() { return blockIdx.y; }

__device__ inline int entry(const BlockTable& table, int request, int column) {
  return table.data[int64_t{request} * table.row + int64_t{column} * table.column];
}

__device__ inline bool is_shared(const WorkItem& item) { return item.first_token < 0; }

__device__ inline int rows_of(const AttentionArgs& args, const WorkItem& item) {
  return item.tokens * args.group.divisor;
}

}  // namespace kvslice
