// This is the shared memory of a thread block while it runs wide items, which have many rows.
//
// The producer warpgroup copies stages of keys and of values into two ring buffers, and converts a
// quantised cache to 16 bits. The stages of all items follow each other without a pause. Two
// consumer warpgroups read them.
#pragma once

#include "attention/keys.cuh"
#include "attention/narrow/memory.cuh"
#include "ptx/barriers.cuh"

namespace kvslice {

constexpr bool kKeyRing = false, kValueRing = true;

// Converting a vector of bytes makes two vectors. If adjacent threads stored their two side by
// side, long rows would have bank conflicts. So there the first go to the row's first half, and the
// others to its second.
template <class F, bool kIsValue>
struct VectorOrder {
  static constexpr bool kIsSplit =
      F::kIsQuantized && (kIsValue ? F::kValueVectors : F::kHeadVectors) >= 8;

  // Returns the vector of a row in the ring that holds the 8 dimensions from 8 * `vector` on.
  __host__ __device__ static constexpr uint32_t place(uint32_t vector) {
    return kIsSplit ? vector % 2 * (F::kSize / 16) + vector / 2 : vector;
  }
};

// The work items and the barriers lie at the end, where narrow items do not overwrite them.
constexpr int kPairItemsAt = kPairBytes - 1024;

template <class F>
struct Ring {
  static constexpr int kSize = F::kSize;
  static constexpr int kKeys = kSize <= 128 ? 128 : 64;  // A stage has this many keys.
  static constexpr int kRowBytes = kSize * sizeof(uint16_t), kStageBytes = kKeys * kRowBytes;
  // The keys of kvslice_int4 are multiplied as bytes, so its buffers for keys are half as large,
  // and a stage of 16-bit keys takes two of them.
  static constexpr int kKeyParts = F::kHasCenters ? 2 : 1, kKeyBytes = kStageBytes / kKeyParts;
  using Stage = Swizzled<kKeys>;
  using KeyTile = Swizzled<kKeys, kRowBytes / kKeyParts>;
  using QueryTile = Swizzled<kGroupRows>;

  // The rings have this many buffers, and a cache that is converted whole also has `kRaw` buffers
  // for bytes that await conversion. All are as many as shared memory holds.
  static constexpr bool kIsConverted = F::kIsQuantized && !F::kHasCenters;
  static constexpr int kValueDepth = kSize == 64 || (kSize == 128 && !kIsConverted) ? 3 : 2;
  static constexpr int kKeyDepth = !F::kHasCenters ? kValueDepth : kSize == 128 ? 5 : 6;
  static constexpr int kRaw = !kIsConverted ? 0 : kSize <= 128 ? 3 : 2;
  // A stage's scales are copied with its raw keys, and are needed until its softmax. They have
  // enough buffers for that whole time, so they need no barrier. Long heads lack one more buffer
  // for consumers that alternate stages, which therefore release their keys after the softmax.
  static constexpr int kScaleStages = F::kIsCompact ? kRaw + kKeyDepth : 1;
  static constexpr bool kNeedsScalesHeld = F::kIsCompact && kRaw == 2;
  static constexpr int kScaleBytes = 2 * kKeys * (F::kHasCenters ? 2 : 4);

  static constexpr int kKeysAt = 2 * kGroupRows * kRowBytes;
  static constexpr int kValuesAt = kKeysAt + kKeyDepth * kKeyBytes;
  static constexpr int kRawAt = kValuesAt + kValueDepth * kStageBytes;
  static constexpr int kScalesAt = kRawAt + kRaw * kStageBytes / 2;
  static_assert(kScalesAt + kScaleStages * kScaleBytes <= kPairItemsAt);

  __device__ static char* queries(int consumer) {
    return dynamic_shared_memory() + consumer * kGroupRows * kRowBytes;
  }
  __device__ static char* stage(bool is_value, uint32_t number) {
    return dynamic_shared_memory() + (is_value ? kValuesAt + number % kValueDepth * kStageBytes
                                               : kKeysAt + number % kKeyDepth * kKeyBytes);
  }
  __device__ static char* raw(uint32_t number) {
    return dynamic_shared_memory() + kRawAt + number % kRaw * (kStageBytes / 2);
  }
  __device__ static char* scales(uint32_t number) {
    return dynamic_shared_memory() + kScalesAt + number % kScaleStages * kScaleBytes;
  }

  // Every producer thread arrives at the full barrier, and every consumer warp at the empty
  // barrier. On kvslice_int4 all three warpgroups read the keys' buffers with ordinary loads, so
  // there every thread arrives, and thereby orders its own loads before the next copy.
  __device__ static PhaseBarrier full(bool is_value, uint32_t number) {
    return barrier(2 * place(is_value, number));
  }
  __device__ static PhaseBarrier empty(bool is_value, uint32_t number) {
    return barrier(2 * place(is_value, number) + 1);
  }

  // A barrier knows only the parity of its phase. So a caller must know that the buffer has been
  // filled for its previous use, which it does if it has seen any later stage.
  __device__ static void await_full(bool is_value, uint32_t number) {
    full(is_value, number).await(phase(is_value, number));
  }
  __device__ static bool is_full(bool is_value, uint32_t number) {
    return full(is_value, number).has_ended(phase(is_value, number));
  }
  __device__ static void await_empty(bool is_value, uint32_t number) {
    empty(is_value, number).await(phase(is_value, number) + 1);
  }
  __device__ static void release(bool is_value, uint32_t number, int times = 1) {
    if ((F::kHasCenters && !is_value) || threadIdx.x % kWarp == 0)
      empty(is_value, number).arrive(times);
  }

  // Initialises the barriers. All threads of the block must call this.
  __device__ static void start() {
    const uint32_t i = threadIdx.x;
    const int readers = F::kHasCenters && i < 2 * kKeyDepth ? kPairThreads : 2 * kGroupWarps;
    if (i < 2 * (kKeyDepth + kValueDepth)) barrier(i).start(i % 2 ? readers : kWarpgroup);
    __syncthreads();
  }

 private:
  __device__ static uint32_t place(bool is_value, uint32_t number) {
    return is_value ? kKeyDepth + number % kValueDepth : number % kKeyDepth;
  }
  __device__ static uint32_t phase(bool is_value, uint32_t number) {
    return number / (is_value ? kValueDepth : kKeyDepth);
  }
  __device__ static PhaseBarrier barrier(uint32_t index) {
    constexpr int kBarriersAt = kPairItemsAt + kPairThreads / kWarp * sizeof(WorkItem);
    return {shared_address(dynamic_shared_memory() + kBarriersAt + index * sizeof(uint64_t))};
  }
};

// Calls `convert(i, the vector at source(i))` for each of a producer thread's `kCount` vectors. The
// loads run ahead, and the first are issued before `await_destination`.
template <int kCount, class Source, class Await, class Convert>
__device__ inline void convert_vectors(Source source, Await await_destination, Convert convert) {
  constexpr int kAhead = kCount < 3 ? kCount : 3;
  Fragment vectors[kCount];
#pragma unroll
  for (int i = 0; i < kAhead; ++i) vectors[i] = load_words<kVectorBytes>(source(i));
  await_destination();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i + kAhead < kCount) vectors[i + kAhead] = load_words<kVectorBytes>(source(i + kAhead));
    convert(i, vectors[i]);
  }
}

// This iterates over a pair's work items. Each warp advances independently.
class PairItems {
 public:
  __device__ PairItems(int warpgroup, const WorkItem& first)
      : warp_(warpgroup * kGroupWarps + uniform(thread_index() / kWarp)) {
    enter(first);
  }

  __device__ const WorkItem& current() const { return own(); }

  // Moves to the next item, and returns whether there was one. The warp's copy of an item lists the
  // remaining ones, which saves two registers.
  __device__ bool advance(const Plan& plan) {
    const int next = own().next, stop = own().stop;
    if (next == stop) return false;
    WorkItem item = plan.items[next];
    item.next = next + 1, item.stop = stop;
    __syncwarp();
    enter(item);
    return true;
  }

  // Gives this warp's copy of the current item another range of keys.
  __device__ void set_keys(int begin, int end) const {
    __syncwarp();
    if (threadIdx.x % kWarp == 0) own().begin = begin, own().end = end;
    __syncwarp();
  }

 private:
  __device__ WorkItem& own() const {
    return reinterpret_cast<WorkItem*>(dynamic_shared_memory() + kPairItemsAt)[warp_];
  }

  __device__ void enter(const WorkItem& item) const {
    if (threadIdx.x % kWarp == 0) own() = item;
    __syncwarp();
  }

  const int warp_;
};

}  // namespace kvslice
