// One warp's attention of a KV head's queries to tiles of 16 keys.
//
// Keys and values go from memory straight into the tensor cores' registers. A lane loads whole
// pieces, which permutes a head's dimensions: alike for the queries and the keys, so the scores do
// not change, and for the values in a way that `for_each_pair` undoes.
#pragma once

#include <cmath>

#include "decode_sum.cuh"
#include "mma.cuh"

namespace kvslice {

template <class Element, int kSize>
struct WarpAttention {
  using F = Factor<Element>;
  static constexpr int x = kPiece<Element>;
  static constexpr int kPieces = kSize / 4 / x;               // Of a key or a query, in each lane.
  static constexpr int kRun = kSize / 8 < x ? kSize / 8 : x;  // Adjacent elements of a value.
  static constexpr int kRuns = kSize / 8 / kRun;

  struct Tile {
    Words<kPieceBytes> key[2][kPieces];
    Words<kRun * sizeof(Element)> value[4][kRuns];
  };

  uint32_t query[kPieces][x / 2];            // Head g's.
  Weight weight;                             // Head g's, of this lane's keys.
  Pack<float, 4> out[kRuns][kRun / 2] = {};  // Of heads 2t and 2t + 1.

  // As in `multiply_add`.
  __device__ static int g() { return threadIdx.x % kWarp / 4; }
  __device__ static int t() { return threadIdx.x % 4; }

  // `head` is the first element of query head g.
  __device__ explicit WarpAttention(const Element* head) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const auto words = load_words<x>(head + (4 * piece + t()) * x);
#pragma unroll
      for (int i = 0; i < x / 2; ++i) query[piece][i] = factor_pair<Element>(words, i);
    }
  }

  // The tile's i-th key among the four that this lane scores.
  __device__ static int own_key(int i) { return i / 2 * 8 + 2 * t() + i % 2; }

  // Only rows [first, last] are read. The others may hold NaN, which a weight of 0 would not hide.
  __device__ static Tile fetch(const Element* keys, const Element* values, int key_stride,
                               int value_stride, int first, int last) {
    const auto row = [&](int wanted) { return min(max(wanted, first), last); };
    Tile tile;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Element* from = keys + row(8 * half + g()) * key_stride + t() * x;
#pragma unroll
      for (int i = 0; i < kPieces; ++i) tile.key[half][i] = load_words<x>(from + 4 * i * x);
    }
#pragma unroll
    for (int key = 0; key < 4; ++key) {
      const Element* from = values + row(own_key(key)) * value_stride + g() * kRun;
#pragma unroll
      for (int i = 0; i < kRuns; ++i) tile.value[key][i] = load_words<kRun>(from + 8 * i * kRun);
    }
    return tile;
  }

  // Attend to rows [first, last] of a tile. `scale` takes a product to a power of two.
  __device__ void add(const Tile& tile, int first, int last, float scale) {
    float p[4];
    score(tile, p);
    float top = weight.top;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      p[i] = own_key(i) >= first && own_key(i) <= last ? p[i] * scale : -INFINITY;
      top = fmaxf(top, p[i]);
    }
    for (int step : {1, 2}) top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, step));
    const float kept = power_of_two(weight.top - top);
#pragma unroll
    for (float& each : p) each = power_of_two(each - top);
    weight = {top, weight.sum * kept + ((p[0] + p[1]) + (p[2] + p[3]))};
    mix(tile, p, kept);
  }

  // Head g's weight, over the keys of all lanes.
  __device__ Weight total() const {
    Weight all = weight;
    for (int step : {1, 2}) all.sum += __shfl_xor_sync(kAllLanes, all.sum, step);
    return all;
  }

  // Calls `use(head, dim, pair)` for this lane's part of the output, two dimensions at a time.
  template <class Use>
  __device__ void for_each_pair(Use use) const {
#pragma unroll
    for (int i = 0; i < kRuns * kRun / 2; ++i) {
      const int run = i / (kRun / 2), pair = i % (kRun / 2);
      const auto& sum = out[run][pair].at;
#pragma unroll
      for (int odd = 0; odd < 2; ++odd) {
        use(2 * t() + odd, (8 * run + g()) * kRun + 2 * pair,
            Pack<float, 2>{{sum[odd], sum[2 + odd]}});
      }
    }
  }

 private:
  // Queries times keys. Rows g and g + 8 both hold head g, each with half of its dimensions, which
  // spares registers. So of each product only one half of the rows counts.
  __device__ void score(const Tile& tile, float (&scores)[4]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Pack<float, 4> upper = {}, lower = {};
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const auto key = [&](int i) { return factor_pair<Element>(tile.key[half][piece], i); };
#pragma unroll
        for (int i = 0; i < x / 2; i += 4) {
          const uint32_t* words = query[piece] + i;
          const Pack<uint32_t, 4> rows{{words[0], words[2], words[1], words[3]}};
          multiply_add<F>(upper, rows, {{key(i), key(i + 1)}});
          multiply_add<F>(lower, rows, {{key(i + 2), key(i + 3)}});
        }
      }
      for (int i : {0, 1}) scores[2 * half + i] = upper.at[i] + lower.at[2 + i];
    }
  }

  // Transposed values times weights. A weight is the sum of two factors, so that only the final
  // rounding shows in the result.
  __device__ void mix(const Tile& tile, float (&p)[4], float kept) {
    const Pack<uint32_t, 2> high{{take_pair<F>(p[0], p[1]), take_pair<F>(p[2], p[3])}};
    const Pack<uint32_t, 2> low{{take_pair<F>(p[0], p[1]), take_pair<F>(p[2], p[3])}};
    const float keep[2] = {__shfl_sync(kAllLanes, kept, 8 * t()),
                           __shfl_sync(kAllLanes, kept, 8 * t() + 4)};
    constexpr uint32_t kFirsts = 0x5410, kSeconds = 0x7632;
#pragma unroll
    for (int i = 0; i < kRuns * kRun / 2; ++i) {
      const int run = i / (kRun / 2), pair = i % (kRun / 2);
      const auto of_keys = [&](int key, uint32_t which) {
        return __byte_perm(factor_pair<Element>(tile.value[key][run], pair),
                           factor_pair<Element>(tile.value[key + 1][run], pair), which);
      };
      const Pack<uint32_t, 4> values{
          {of_keys(0, kFirsts), of_keys(0, kSeconds), of_keys(2, kFirsts), of_keys(2, kSeconds)}};
      // The tensor cores truncate as they add, which would bias a long sum.
      Pack<float, 4> sum = {};
      multiply_add<F>(sum, values, low);
      multiply_add<F>(sum, values, high);
#pragma unroll
      for (int j = 0; j < 4; ++j)
        out[run][pair].at[j] = out[run][pair].at[j] * keep[j % 2] + sum.at[j];
    }
  }
};

}  // namespace kvslice
