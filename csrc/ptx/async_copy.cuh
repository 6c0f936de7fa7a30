// These wrap cp.async, the asynchronous copy from global to shared memory.
#pragma once

#include <cstdint>

namespace kvslice {

// Data that is read only once gets the evict-first policy, so that shared keys and partial results
// stay in L2.
__device__ inline uint64_t l2_policy(bool is_read_once) {
  uint64_t once, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(once));
  asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(normal));
  return is_read_once ? once : normal;
}

// Starts to copy 16 bytes to shared memory. If `is_valid` is false, it reads nothing and writes 0.
__device__ inline void copy_async(uint32_t to, const void* from, bool is_valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(is_valid ? 16 : 0)
               : "memory");
}

// Copies 16 bytes with an L2 eviction policy. ptxas 13.0 emits an illegal instruction for this if
// it can hold a part of `to` in a uniform register. tests/test_machine_code.py looks for that.
__device__ inline void copy_async_with(uint32_t to, const void* from, bool is_valid,
                                       uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to),
               "l"(from), "r"(is_valid ? 16 : 0), "l"(policy)
               : "memory");
}

// Copies 4 bytes in the same way as `copy_async`.
__device__ inline void copy_word_async(uint32_t to, const void* from, bool is_valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
               "r"(is_valid ? 4 : 0)
               : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups of copies but the newest `kPending`.
template <int kPending>
__device__ inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace kvslice
