// Named barriers and, from sm_90, mbarriers synchronise a part of a thread block.
#pragma once

#include <cstdint>

namespace kvslice {

// Named barrier `number` completes once `threads` threads have called either of these two.
__device__ inline void sync_at(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

__device__ inline void arrive_at(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// This is `sync_at`, and also returns whether any of the threads passed true.
__device__ inline bool any_at(int number, int threads, bool is_true) {
  uint32_t any;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(number), "r"(threads), "r"(uint32_t{is_true})
      : "memory");
  return any;
}

// This wraps an mbarrier. Each of its phases ends after a fixed number of arrivals.
struct PhaseBarrier {
  uint32_t address;

  __device__ void start(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }

  __device__ void arrive(int times = 1) const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(times)
                 : "memory");
  }

  // Arrives once all of this thread's asynchronous copies so far are complete.
  __device__ void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }

  // Waits until `phase` has ended. The hardware tracks only its parity, so it must be the current
  // phase or the previous one.
  __device__ void await(uint32_t phase) const {
    asm volatile(
        "{ .reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again; }" ::"r"(address),
        "r"(phase % 2)
        : "memory");
  }

  // Returns whether `await` would return at once.
  __device__ bool has_ended(uint32_t phase) const {
    uint32_t ended;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; "
        "selp.u32 %0, 1, 0, p; }"
        : "=r"(ended)
        : "r"(address), "r"(phase % 2)
        : "memory");
    return ended;
  }
};

}  // namespace kvslice
