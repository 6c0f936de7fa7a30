// With programmatic dependent launch (PDL), from sm_90, a kernel may start while the previous one
// is still running.
#pragma once

namespace kvslice {

// The next kernel may start once every thread block has called this or has ended.
__device__ inline void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Waits for the previous kernel, and lets the next one start. A thread calls this before it touches
// memory that the previous kernel may use, and at least one calls it before the kernel ends.
__device__ inline void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  pdl_launch_dependents();
}

// A prefetch is safe before `pdl_wait`, because L2 is coherent with the previous kernel's writes.
__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// This is only for memory that the previous kernel does not write.
__device__ inline void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

}  // namespace kvslice
