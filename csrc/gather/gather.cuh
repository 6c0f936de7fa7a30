// A prefill gathers its keys and values before FlashAttention, and merges partial results after it.
#pragma once

#include <cmath>

#include "formats/codec.cuh"

namespace kvslice {

// Multiplies eight e4m3 numbers by their scale, rounds them to 16 bits, and stores them.
template <class Half>
__device__ inline void store_dequantized(const Side& side, uint32_t token, uint32_t head,
                                         uint32_t dim, const Words<8>& bytes) {
  const float scale = side.scale.data ? side.scale.data[head * side.scale.head] : 1;
  Words<kVectorBytes> words;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto pair = unpack_pair<__half>(e4m3_to_half(bytes.at[i / 2]).at[i % 2]);
    words.at[i] = pack_pair<Half>(pair.at[0] * scale, pair.at[1] * scale);
  }
  store(reinterpret_cast<uint32_t*>(address<Half>(side.rows, token, head, dim)), words);
}

// Each thread fills one 16-byte vector of a key, and one of its value.
template <class Bits, class Out>
__global__ void gather_tokens(const Gather gather, const TokenGrid grid,
                              const Divider vectors_per_head) {
  constexpr int x = kPerVector<Out>;
  const auto [token, column] = grid.locate();
  const auto [head, vector] = divide(column, vectors_per_head);
  const auto [page, offset] = divide(gather.start + token, gather.block_size);
  pdl_wait();
  if (token >= grid.tokens) return;

  const int64_t wanted = entry(gather.indices, gather.by_block ? page : token);
  const int index = checked(gather.indices, wanted);
  if (wanted < Gather::kZeros) return;
  Words<x * sizeof(Bits)> key = {}, value = {};
  if (index >= 0) {
    const Division slot = gather.by_block ? Division{static_cast<uint32_t>(index), offset}
                                          : divide(index, gather.block_size);
    key = load_words<x>(address<const Bits>(gather.key.cache, slot, head, vector * x));
    value = load_words<x>(address<const Bits>(gather.value.cache, slot, head, vector * x));
  }
  if constexpr (std::is_same_v<Bits, Out>) {
    store(reinterpret_cast<uint32_t*>(address<Bits>(gather.key.rows, token, head, vector * x)),
          key);
    store(reinterpret_cast<uint32_t*>(address<Bits>(gather.value.rows, token, head, vector * x)),
          value);
  } else {
    store_dequantized<Out>(gather.key, token, head, vector * x, key);
    store_dequantized<Out>(gather.value, token, head, vector * x, value);
  }
}

// A row of `b` whose log-sum-exp is -inf is empty, and is dropped whatever it holds.
template <class T, int N>
__global__ void merge_rows(const Merge merge, const TokenGrid grid,
                           const Divider vectors_per_head) {
  const Division cell = grid.locate(), vector = divide(cell.remainder, vectors_per_head);
  const uint32_t token = cell.quotient, head = vector.quotient, dim = vector.remainder * N;
  pdl_wait();
  if (token >= grid.tokens) return;

  const auto lse = [&](const Lse& of) -> float& {
    return of.data[head * of.head + token * of.token];
  };
  const float a_lse = lse(merge.a_lse), b_lse = lse(merge.b_lse);
  const auto b = convert<float>(load<N>(address<const T>(merge.b, token, head, dim)));
  auto sum = merge.a_is_float
                 ? load<N>(address<const float>(merge.a, token, head, dim))
                 : convert<float>(load<N>(address<const T>(merge.a, token, head, dim)));

  float sum_lse = a_lse;
  if (b_lse != -INFINITY) {
    const float ratio = expf(-fabsf(a_lse - b_lse));
    const float larger = 1 / (1 + ratio), smaller = ratio * larger;
    const bool a_is_larger = a_lse >= b_lse;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sum.at[i] =
          sum.at[i] * (a_is_larger ? larger : smaller) + b.at[i] * (a_is_larger ? smaller : larger);
    }
    sum_lse = fmaxf(a_lse, b_lse) + log1pf(ratio);
  }

  if (merge.out_is_float) {
    store(address<float>(merge.out, token, head, dim), sum);
  } else {
    store(address<T>(merge.out, token, head, dim), convert<T>(sum));
  }
  if (dim == 0) lse(merge.out_lse) = sum_lse;
}

}  // namespace kvslice
