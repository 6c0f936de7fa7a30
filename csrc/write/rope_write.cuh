// This kernel fuses per-head RMSNorm, RoPE and the flash write. It computes in float32, and rounds
// once.
#pragma once

#include "formats/compact.cuh"

namespace kvslice {

// Rotates N pairs. In the NeoX style a pair is (x[0][i], x[1][i]), and otherwise two neighbours.
template <int N>
__device__ inline void rotate(Pack<float, N> (&x)[2], const Pack<float, N>& cos,
                              const Pack<float, N>& sin, bool neox) {
  const auto rotate_pair = [&](float& a, float& b, int i) {
    const float first = a * cos.at[i] - b * sin.at[i];
    b = b * cos.at[i] + a * sin.at[i];
    a = first;
  };
  if (neox) {
#pragma unroll
    for (int i = 0; i < N; ++i) rotate_pair(x[0].at[i], x[1].at[i], i);
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i)
      rotate_pair(x[2 * i / N].at[2 * i % N], x[2 * i / N].at[2 * i % N + 1], i);
  }
}

// Permutes a head's elements through shared memory, into the layout that `CompactHead` expects.
template <int N>
__device__ inline Pack<float, 2 * N> reorder_by_halves(const Pack<float, N> (&x)[2],
                                                       const uint32_t (&dims)[2], uint32_t lane,
                                                       uint32_t lanes) {
  __shared__ alignas(kVectorBytes) float memory[kTokenGridThreads * 2 * N];
  float* const head = memory + (threadIdx.x - lane) * 2 * N;
  store(head + dims[0], x[0]), store(head + dims[1], x[1]);
  __syncwarp();
  const Pack<float, N> runs[] = {load<N>(head + lane * N), load<N>(head + (lanes + lane) * N)};
  return bit_cast<Pack<float, 2 * N>>(runs);
}

// Each query, key and value head of a token gets `lanes` adjacent threads, a power of two within a
// warp. A thread holds two runs of N elements, chosen so that it has both elements of every pair
// that it rotates.
//
// In a decode step the instruction cache is cold, so shorter code runs faster. That is why only the
// instances with `kQuantizes` contain the conversion to fp8, and only those with a `kCompactSize`
// contain the compact codec. `kCompactSize` is then the head size.
template <class T, int N, bool kQuantizes, int kCompactSize>
__global__ void rope_write(const __grid_constant__ Rope rope, const TokenGrid grid,
                           const __grid_constant__ Write write, const Divider lanes,
                           const Divider queries_per_key) {
  const Division cell = grid.locate(), thread = divide(cell.remainder, lanes);
  const uint32_t token = cell.quotient, any_head = thread.quotient, lane = thread.remainder;
  const bool is_query = any_head < rope.query_heads;
  const bool is_value = any_head >= rope.query_heads + write.heads;
  const uint32_t head = any_head - (is_query ? 0 : rope.query_heads) - (is_value ? write.heads : 0);
  const Side& side = is_value ? write.value : write.key;
  const int half = rope.rotary_dim / 2;
  const bool rotates = !is_value && lane * N < half;
  const bool halves = rotates && rope.neox;
  const uint32_t dims[2] = {halves ? lane * N : 2 * lane * N,
                            halves ? lane * N + half : (2 * lane + 1) * N};
  const bool has_work = token < grid.tokens && 2 * lane * N < side.head_size;
  const T* weight = static_cast<const T*>(is_query   ? rope.query_weight
                                          : is_value ? nullptr
                                                     : rope.key_weight);
  const Scale& scale = is_query ? rope.out_scale : side.scale;
  pdl_wait();

  Pack<T, N> raw[2] = {}, norm_weight[2] = {}, cos = {}, sin = {};
  int slot = -1;
  float divisor = 1;
  if (has_work) {
    const int64_t position = rope.positions.data ? entry(rope.positions, token) : token;
    const int64_t wanted = !is_query && token < write.tokens ? entry(write.slots, token) : -1;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      raw[i] = load<N>(address<const T>(is_query ? rope.query : side.rows, token, head, dims[i]));
      if (weight) norm_weight[i] = load<N>(weight + dims[i]);
    }
    if (kQuantizes && scale.data) {
      divisor = scale.data[(is_query ? divide(head, queries_per_key).quotient : head) * scale.head];
    }
    if (const int64_t row = checked(rope.positions, position); rotates && row >= 0) {
      const T* angles = static_cast<const T*>(rope.cos_sin) + row * rope.rotary_dim + lane * N;
      cos = load<N>(angles);
      sin = load<N>(angles + half);
    }
    slot = checked(write.slots, wanted);
  }

  Pack<float, N> x[2] = {convert<float>(raw[0]), convert<float>(raw[1])};
  if (rope.query_weight || rope.key_weight) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) squares += x[i / N].at[i % N] * x[i / N].at[i % N];
    for (int delta = lanes.divisor / 2; delta; delta /= 2) {
      squares += __shfl_xor_sync(kAllLanes, squares, delta);
    }
    if (weight) {
      const float inverse_rms = rsqrtf(squares / side.head_size + rope.epsilon);
#pragma unroll
      for (int i = 0; i < 2 * N; ++i) {
        x[i / N].at[i % N] *= inverse_rms * static_cast<float>(norm_weight[i / N].at[i % N]);
      }
    }
  }
  if (rotates) rotate(x, convert<float>(cos), convert<float>(sin), rope.neox);
  if constexpr (kCompactSize > 0) {
    if (__any_sync(kAllLanes, slot >= 0)) {
      CompactHead<kCompactSize, N>(write.compact, slot, write.block_size, head, is_value)
          .write(reorder_by_halves(x, dims, lane, kCompactSize / (2 * N)));
    }
    if (!is_query) return;
  }
  if (!has_work || (!is_query && slot < 0)) return;

  const Division place = divide(slot, write.block_size);
  const auto put = [&](int i, auto pack) {
    using Out = std::remove_reference_t<decltype(pack.at[0])>;
    store(is_query ? address<Out>(rope.out, token, head, dims[i])
                   : address<Out>(side.cache, place, head, dims[i]),
          pack);
  };
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (kQuantizes && scale.data) {
      put(i, to_fp8(x[i], divisor, is_query ? CacheFormat::kE4M3 : write.format));
    } else {
      put(i, convert<T>(x[i]));
    }
  }
}

}  // namespace kvslice
