// These wrap wgmma, Hopper's warpgroup matrix product. Only code for sm_90a may use them.
#pragma once

#include "ptx/mma.cuh"

namespace kvslice {

// Makes the writes to shared memory that this thread has made, or has waited for, visible to wgmma.
__device__ inline void fence_for_wgmma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit_wgmma() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all groups of products but the newest `kPending`.
template <int kPending>
__device__ inline void await_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving any use of these registers across the instructions above.
template <int N>
__device__ inline void fence_registers(Accumulator (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) asm volatile("" : "+f"(sums[i / 4].at[i % 4])::"memory");
}

template <class Integer, int N>
__device__ inline void fence_registers(Pack<Integer, 4> (&fragments)[N]) {
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) asm volatile("" : "+r"(fragments[i / 4].at[i % 4])::"memory");
}

// These wrap setmaxnreg, with which a whole warpgroup changes its number of registers for each
// thread. Acquiring blocks until another warpgroup has released enough.
template <int kCount>
__device__ inline void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ inline void acquire_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Stores four 8 x 8 matrices of 16-bit elements. This is the inverse of `load_matrices`.
__device__ inline void store_matrices(uint32_t row, const Fragment& f) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(f.at[0]), "r"(f.at[1]), "r"(f.at[2]), "r"(f.at[3])
               : "memory");
}

// This is the wgmma descriptor of an operand in a `Swizzled` tile.
struct Operand {
  uint32_t low, high;

  template <class Tile>
  __device__ static Operand in(uint32_t address) {
    // The compiler would otherwise hoist all descriptors out of the loops, and spill registers.
    asm volatile("" : "+r"(address));
    constexpr uint32_t kSwizzle = Tile::kRowBytes == 128 ? 1 : 2, kEightRows = 8 * Tile::kRowBytes;
    return {Tile::kPanelBytes >> 4 << 16 | (address & 0x3ffff) >> 4,
            kSwizzle << 30 | kEightRows >> 4};
  }
  template <class Tile>
  __device__ static Operand in(const char* tile) {
    return in<Tile>(shared_address(tile));
  }
  __device__ Operand operator+(uint32_t bytes) const { return {low + (bytes >> 4), high}; }
  __device__ uint64_t descriptor() const { return uint64_t{high} << 32 | low; }
};

#define KVSLICE_SUM(i) \
  "+f"(sum[i].at[0]), "+f"(sum[i].at[1]), "+f"(sum[i].at[2]), "+f"(sum[i].at[3])
#define KVSLICE_SUMS(i)                                                                           \
  KVSLICE_SUM(i), KVSLICE_SUM(i + 1), KVSLICE_SUM(i + 2), KVSLICE_SUM(i + 3), KVSLICE_SUM(i + 4), \
      KVSLICE_SUM(i + 5), KVSLICE_SUM(i + 6), KVSLICE_SUM(i + 7)
#define KVSLICE_FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define KVSLICE_FIRST_32 \
  KVSLICE_FIRST_16       \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define KVSLICE_FIRST_64                                                               \
  KVSLICE_FIRST_32                                                                     \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define KVSLICE_WGMMA(shape, operands, ...)                                           \
  if constexpr (std::is_same_v<Half, __half>) {                                       \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " operands ";"   \
                 : __VA_ARGS__);                                                      \
  } else {                                                                            \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " operands ";" \
                 : __VA_ARGS__);                                                      \
  }

// sum (+)= a (64 x 16) times the transpose of b (8N x 16), both in shared memory. Warp w holds rows
// 16w to 16w + 15 of the sum, laid out as in `mma`.
template <class Half, bool kAdds, int N>
__device__ inline void wgmma_transposed(Accumulator (&sum)[N], Operand a, Operand b) {
  static_assert(N == 8 || N == 16);
#define KVSLICE_INPUTS "l"(a.descriptor()), "l"(b.descriptor()), "n"(int{kAdds})
  if constexpr (N == 8) {
    KVSLICE_WGMMA("m64n64k16", "{" KVSLICE_FIRST_32 "}, %32, %33, %34, 1, 1, 0, 0",
                  KVSLICE_SUMS(0) : KVSLICE_INPUTS)
  } else {
    KVSLICE_WGMMA("m64n128k16", "{" KVSLICE_FIRST_64 "}, %64, %65, %66, 1, 1, 0, 0",
                  KVSLICE_SUMS(0), KVSLICE_SUMS(8) : KVSLICE_INPUTS)
  }
#undef KVSLICE_INPUTS
}

// sum[:N] += a (64 x 16, in registers as in `mma`) times b (16 x 8N, in shared memory).
template <class Half, int N>
__device__ inline void wgmma(Accumulator* sum, const Fragment& a, Operand b) {
  static_assert(N == 8 || N == 16);
#define KVSLICE_INPUTS "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(b.descriptor())
  if constexpr (N == 8) {
    KVSLICE_WGMMA("m64n64k16", "{" KVSLICE_FIRST_32 "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1",
                  KVSLICE_SUMS(0) : KVSLICE_INPUTS)
  } else {
    KVSLICE_WGMMA("m64n128k16", "{" KVSLICE_FIRST_64 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1",
                  KVSLICE_SUMS(0), KVSLICE_SUMS(8) : KVSLICE_INPUTS)
  }
}

// sum += a (64 x 16, in registers) times the transpose of b (32 x 16), both in float16.
__device__ inline void wgmma_transposed(Accumulator (&sum)[4], const Fragment& a, Operand b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 {" KVSLICE_FIRST_16
               "}, {%16, %17, %18, %19}, %20, 1, 1, 1, 0;"
               : KVSLICE_SUM(0), KVSLICE_SUM(1), KVSLICE_SUM(2), KVSLICE_SUM(3)
               : KVSLICE_INPUTS);
}

#undef KVSLICE_SUM
#define KVSLICE_SUM(i) \
  "+r"(sum[i].at[0]), "+r"(sum[i].at[1]), "+r"(sum[i].at[2]), "+r"(sum[i].at[3])

// sum (+)= a (64 x 32, signed bytes as in `mma_bytes`) times the transpose of b (64 x 32,
// unsigned).
template <bool kAdds>
__device__ inline void wgmma_bytes(Pack<int, 4> (&sum)[8], const Fragment& a, Operand b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.s32.s8.u8 {" KVSLICE_FIRST_32
               "}, {%32, %33, %34, %35}, %36, %37;"
               : KVSLICE_SUMS(0)
               : KVSLICE_INPUTS, "n"(int{kAdds}));
}

#undef KVSLICE_INPUTS

// This is the same product with both operands in shared memory, and b of 8N x 32.
template <bool kAdds, int N>
__device__ inline void wgmma_bytes(Pack<int, 4> (&sum)[N], Operand a, Operand b) {
  static_assert(N == 8 || N == 16);
#define KVSLICE_INPUTS "l"(a.descriptor()), "l"(b.descriptor()), "n"(int{kAdds})
  if constexpr (N == 8) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.s32.s8.u8 {" KVSLICE_FIRST_32
                 "}, %32, %33, %34;"
                 : KVSLICE_SUMS(0)
                 : KVSLICE_INPUTS);
  } else {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.u8 {" KVSLICE_FIRST_64
                 "}, %64, %65, %66;"
                 : KVSLICE_SUMS(0), KVSLICE_SUMS(8)
                 : KVSLICE_INPUTS);
  }
}

#undef KVSLICE_INPUTS
#undef KVSLICE_WGMMA
#undef KVSLICE_FIRST_64
#undef KVSLICE_FIRST_32
#undef KVSLICE_FIRST_16
#undef KVSLICE_SUMS
#undef KVSLICE_SUM

}  // namespace kvslice
