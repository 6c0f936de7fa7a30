// All kernels share these helpers for addressing and for vectorised loads and stores.
#pragma once

#include <cstring>

#include "common/args.h"
#include "ptx/pdl.cuh"

namespace kvslice {

constexpr int kWarp = 32;
constexpr int kLineBytes = 128;
constexpr int kTokenGridThreads = 128;  // This is the size of a `TokenGrid`'s thread blocks.
constexpr unsigned kAllLanes = 0xffffffffu;

template <class T>
constexpr int kPerVector = kVectorBytes / sizeof(T);

// Returns `threadIdx.x`. The volatile read keeps the compiler from hoisting every address that
// depends on it out of the loops, which would exhaust the registers.
__device__ inline uint32_t unhoisted_thread() {
  uint32_t index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

struct Division {
  uint32_t quotient, remainder;
};

__device__ inline Division divide(uint32_t n, const Divider& by) {
  const uint32_t quotient = (__umulhi(n, by.magic) + n) >> by.shift;
  return {quotient, n - quotient * by.divisor};
}

// This grid has one thread for each of the `width` columns of each token. Its y counts spans of
// tokens, so that the index within a span stays in a `Divider`'s range.
struct TokenGrid {
  Divider width;
  uint32_t span, tokens;

  // Returns the thread's token and column. A thread without work gets a token of `tokens` or more.
  __device__ Division locate() const {
    const auto [token, column] = divide(blockIdx.x * blockDim.x + threadIdx.x, width);
    return {token < span ? blockIdx.y * span + token : tokens, column};
  }
};

template <class T, int N>
struct Pack {
  T at[N];
};

template <class To, class From>
__device__ inline To bit_cast(const From& from) {
  static_assert(sizeof(To) <= sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

template <int kBytes>
struct WordOf {
  using Type = uint4;
};
template <>
struct WordOf<8> {
  using Type = uint2;
};
template <>
struct WordOf<4> {
  using Type = uint32_t;
};
template <>
struct WordOf<2> {
  using Type = uint16_t;
};
template <>
struct WordOf<1> {
  using Type = uint8_t;
};

// Loads N elements with the fewest accesses. The address must be aligned to their total size, or to
// 16 bytes if that is less.
template <int N, class T>
__device__ inline Pack<T, N> load(const T* from) {
  using Word = typename WordOf<N * sizeof(T)>::Type;
  Pack<Word, N * sizeof(T) / sizeof(Word)> words;
#pragma unroll
  for (int i = 0; i < sizeof(words) / sizeof(Word); ++i) {
    words.at[i] = reinterpret_cast<const Word*>(from)[i];
  }
  return bit_cast<Pack<T, N>>(words);
}

template <class T, int N>
__device__ inline void store(T* to, const Pack<T, N>& pack) {
  using Word = typename WordOf<N * sizeof(T)>::Type;
  const auto words = bit_cast<Pack<Word, N * sizeof(T) / sizeof(Word)>>(pack);
#pragma unroll
  for (int i = 0; i < sizeof(words) / sizeof(Word); ++i) {
    reinterpret_cast<Word*>(to)[i] = words.at[i];
  }
}

// The compiler gives each 8-bit or 16-bit element a whole register, so data that stays in registers
// is packed into 32-bit words.
template <int kBytes>
using Words = Pack<uint32_t, kBytes / sizeof(uint32_t)>;

template <int N, class T>
__device__ inline Words<N * sizeof(T)> load_words(const T* from) {
  return load<N * sizeof(T) / sizeof(uint32_t)>(reinterpret_cast<const uint32_t*>(from));
}

// Returns the 16-byte vector whose element i is `element(i)`.
template <class T, class Element>
__device__ inline Words<kVectorBytes> make_vector(Element element) {
  constexpr int kPerWord = sizeof(uint32_t) / sizeof(T);
  Words<kVectorBytes> vector = {};
#pragma unroll
  for (int i = 0; i < kPerVector<T>; ++i) {
    vector.at[i / kPerWord] |= uint32_t{static_cast<T>(element(i))} << i % kPerWord * 8 * sizeof(T);
  }
  return vector;
}

template <class T>
__device__ inline T* address(const Rows& rows, uint32_t token, uint32_t head, uint32_t dim) {
  return static_cast<T*>(rows.data) + token * rows.token + head * rows.head + dim * rows.dim;
}

// `slot` holds a block as its quotient, and the offset in that block as its remainder.
template <class T>
__device__ inline int64_t slot_offset(const Cache& cache, Division slot) {
  constexpr uint32_t x = kPerVector<T>;
  return slot.quotient * cache.block + slot.remainder / x * cache.slot_hi +
         slot.remainder % x * cache.slot_lo;
}

template <class T>
__device__ inline T* address(const Cache& cache, Division slot, uint32_t head, uint32_t dim) {
  constexpr uint32_t x = kPerVector<T>;
  T* in_first_slot = static_cast<T*>(cache.data) + head * cache.head + dim / x * cache.dim_hi +
                     dim % x * cache.dim_lo;
  return in_first_slot + slot_offset<T>(cache, slot);
}

__device__ inline const void* address(const Indices& indices, uint32_t i) {
  return static_cast<const char*>(indices.data) + i * indices.stride * (indices.is_int64 ? 8 : 4);
}

__device__ inline int64_t entry(const Indices& indices, uint32_t i) {
  const void* at = address(indices, i);
  return indices.is_int64 ? *static_cast<const int64_t*>(at) : *static_cast<const int32_t*>(at);
}

__device__ inline const int* address(const BlockTable& table, int request, int column) {
  return &table.data[int64_t{request} * table.row + int64_t{column} * table.column];
}

__device__ inline int entry(const BlockTable& table, int request, int column) {
  return *address(table, request, column);
}

__device__ inline const char* address(const PagedCache& cache, uint32_t block, uint32_t slot,
                                      uint32_t head) {
  return cache.data + uint64_t{block} * cache.block + uint64_t{slot} * cache.slot +
         head * cache.head;
}

// Returns `index`, or -1 if it is out of range. Unless it is padding, a bad index is also reported
// to the host.
__device__ inline int checked(const Indices& indices, int64_t index) {
  if (index >= 0 && index < indices.limit) return static_cast<int>(index);
  if (index >= 0 || !indices.negative_is_padding) {
    store(indices.fault, Pack<Fault, 1>{{{index, indices.limit, 1}}});
  }
  return -1;
}

}  // namespace kvslice
