// These wrap the warp-level matrix product mma.sync and its helpers, for every GPU from sm_80.
#pragma once

#include <type_traits>

#include "formats/codec.cuh"

namespace kvslice {

using Accumulator = Pack<float, 4>;
using Fragment = Pack<uint32_t, 4>;

__device__ inline char* dynamic_shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// This is exp2f with subnormal results flushed to zero, which cannot affect a softmax row sum.
__device__ inline float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// The result is within one ulp, if both the number and its inverse are normal.
__device__ inline float inverse_of(float number) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(number));
  return inverse;
}

// Returns (word & mask) | bits. Given two constants, the compiler would use two instructions.
__device__ inline uint32_t and_or(uint32_t word, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

// Loads four 8 x 8 matrices of 16-bit elements with ldmatrix. Lane 8m + r supplies the address of
// row r of matrix m.
template <bool kTranspose>
__device__ inline Fragment load_matrices(uint32_t row) {
  Fragment f;
#define KVSLICE_LDMATRIX(option)                                                            \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3])                 \
               : "r"(row)                                                                   \
               : "memory")
  if constexpr (kTranspose) {
    KVSLICE_LDMATRIX(".trans");
  } else {
    KVSLICE_LDMATRIX("");
  }
#undef KVSLICE_LDMATRIX
  return f;
}

// Computes sum += a (16 x 16) times b (16 x 8). Lane 4g + t holds two numbers in each word:
//   a    rows g, g + 8, g, g + 8, at columns (2t, 2t + 1) twice, then (2t + 8, 2t + 9) twice
//   b    column g, at rows (2t, 2t + 1), then (2t + 8, 2t + 9)
//   sum  row g, then row g + 8, at columns 2t and 2t + 1
template <class Half>
__device__ inline void mma(Accumulator& sum, const Fragment& a, uint32_t b0, uint32_t b1) {
#define KVSLICE_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum.at[0]), "+f"(sum.at[1]), "+f"(sum.at[2]), "+f"(sum.at[3])   \
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Half, __half>) {
    KVSLICE_MMA("f16");
  } else {
    KVSLICE_MMA("bf16");
  }
#undef KVSLICE_MMA
}

// sum += a (16 x 32, signed bytes) times b (32 x 8, unsigned bytes). As above, but a word holds
// four numbers: 4t to 4t + 3, and then those from 4t + 16.
__device__ inline void mma_bytes(Pack<int, 4>& sum, const Fragment& a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.u8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sum.at[0]), "+r"(sum.at[1]), "+r"(sum.at[2]), "+r"(sum.at[3])
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1));
}

}  // namespace kvslice
