// Barriers for a part of a thread block: numbered ones and, from sm_90, ones in shared memory.
#pragma once

#include <cstdint>

namespace kvslice {

// Barrier `number` opens once `threads` have called either of these.
__device__ inline void sync_at(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

__device__ inline void arrive_at(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// An mbarrier. It goes through phases, each of which ends with a fixed number of arrivals.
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

  // Waits until `phase` has ended. Only its parity counts, so it must be this phase or the last.
  __device__ void await(uint32_t phase) const {
    asm volatile(
        "{ .reg .pred ended;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "@!ended bra again; }" ::"r"(address),
        "r"(phase % 2)
        : "memory");
  }
};

}  // namespace kvslice
