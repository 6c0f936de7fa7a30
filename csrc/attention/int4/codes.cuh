// `CodeAttention` is one warp's attention to tiles of kvslice_int4 in shared memory.
//
// A byte is a key's code, so the scores are integer products with no unpacking. The byte's low bits
// are the value's code, which one mask turns into a float16.
#pragma once

#include "attention/int4/stream.cuh"
#include "attention/narrow/attend.cuh"
#include "formats/int4.cuh"

namespace kvslice {

// The queries are prepared as for the other compact formats.
template <int kSize>
struct CodeTraits : KernelTraits<Compact<8>, kSize> {
  static constexpr bool kHasWideItems = false, kHasCenters = true;
};

// If `kHalves` is 1, only rows 0 to 7 are used.
template <int kSize, int kHalves>
class CodeAttention {
 public:
  using F = CodeTraits<kSize>;
  // A warp takes this many keys at once. Long heads have half as many tiles in a stage as warps.
  static constexpr int kKeys = std::min(kInt4Tokens, Int4Stages<kSize>::kCodeKeys / kGroupWarps);

  __device__ CodeAttention(const AttentionArgs& args, Queries<F>& queries, Softmax& softmax)
      : queries_(queries), softmax_(softmax) {
    queries.template convert<kHalves, true>(args, softmax.scales);
#pragma unroll
    for (int i = 0; i < F::kHeadVectors && kStoresRemainders<kSize>; i += 2) {
      store(stored_remainders(i), remainders(i));
    }
  }

  // Attends to the keys from `key` on, which lie in this tile from `row` on.
  __device__ void add(const AttentionArgs& args, const WorkItem& item, int first_row, int key,
                      const char* tile, int row) {
    constexpr Int4Tile kTile{kSize};
    const uint32_t start = shared_address(tile), codes = start + row * kSize;
    const uint32_t scales = start + kTile.scales() + row * sizeof(__nv_bfloat16);
    const auto center = score_center(tile);
    Accumulator scores[kKeys / 8] = {};
    WarpProducts<F, CodeRows<kSize>, kKeys / kMmaKeys>::template score_codes<kHalves>(
        scores, queries_, codes);
    with_scales(scores, scales,
                [&](float& x, float by, int half) { x = x * by + center.at[half]; });

    RowScales& row_scales = softmax_.row_scales;
    softmax_.exponentiate<F, kHalves>(scores, args, item, first_row, key,
                                      [&](const auto& by) { row_scales.rescale(by); });
    with_scales(scores, scales + kInt4Tokens * sizeof(__nv_bfloat16),
                [](float& x, float by, int) { x *= by; });
    row_scales.normalize<kHalves>(scores, [&](const auto& by) {
      scale_rows(sums_, by);
      scale_rows<kHalves>(zero_points_, by);
    });
    add_value_codes(scores, codes);
  }

  // Turns the sums of codes into sums of values, in the layout of a 16-bit cache's accumulators.
  // The recent tokens can then be added to them, and the combine kernel needs no rotation.
  __device__ void rotate_back(Accumulator (&out)[kSize / 8]) const {
    constexpr int kDimBlocks = kSize / 16;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const float unit = softmax_.row_scales.of_row.at[half] * (kInverseRoot<kSize> * 0x1p16f);
      const float zero_point = zero_points_[0].at[2 * half] * unit;
      // Element i of `x[block][parity]` begins as dimension 4t + 2i + parity of its block of 16.
      float x[kDimBlocks][2][2];
#pragma unroll
      for (int i = 0; i < 4 * kDimBlocks; ++i) {
        const float sum = kHalves == 1 ? sums_[i / 4].at[i % 4] : sums_[i / 2].at[2 * half + i % 2];
        x[i / 4][i / 2 % 2][i % 2] = sum * (i / 2 % 2 ? unit : unit * 256) - zero_point;
      }
      hadamard<4 * kDimBlocks>([&](int i) -> float& { return x[i / 4][i / 2 % 2][i % 2]; });
#pragma unroll
      for (int i = 0; i < 2 * kDimBlocks; ++i) {
        transform_across(x[i / 2][i % 2], 1);
        transform_across(x[i / 2][i % 2], 2);
      }
      // It is now dimension 8i + 2t + parity.
#pragma unroll
      for (int i = 0; i < 2 * kDimBlocks; ++i) {
        float* const pair = out[i].at + 2 * half;
        pair[0] = x[i / 2][0][i % 2], pair[1] = x[i / 2][1][i % 2];
        flip_signs<2>(pair, signs_from<0, kSize>(i / 4 * 32) >> 2 * lane_column() >> i % 4 * 8);
      }
    }
  }

 private:
  // Returns the queries' remainders in this block of 16 dimensions and the next, as a left operand.
  __device__ Fragment remainders(int dim_block) const {
    const uint32_t *a = queries_.remainders[dim_block], *b = queries_.remainders[dim_block + 1];
    return {{a[0], a[kHalves - 1], b[0], b[kHalves - 1]}};
  }

  __device__ static uint32_t* stored_remainders(int dim_block) {
    return Int4Group<kSize>::memory().remainders[dim_block / 2][threadIdx.x].at;
  }

  // Returns each half's product with the tile's centre. The high and the low bytes are the even and
  // the odd columns. A centre can be far larger than the keys' spread around it, so this product
  // also uses the queries' remainders.
  __device__ Pack<float, kHalves> score_center(const char* tile) const {
    constexpr Int4Tile kTile{kSize};
    const int lane = threadIdx.x % kWarp;
    const uint32_t row = shared_address(tile) + kTile.center() + lane % 2 * kSize;
    Pack<int, 4> sums[kHalves + 1] = {};
#pragma unroll
    for (int vector = 0; vector < F::kHeadVectors; vector += 4) {
      const Fragment bytes = load_matrices<false>(row + (vector + lane / 8) * kVectorBytes);
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const auto add = [&](Pack<int, 4>& sum, const Fragment& query) {
          mma_bytes(sum, query, bytes.at[i], bytes.at[i + 1]);
        };
        const uint32_t* a = queries_.fragments[vector + i].at;
        const uint32_t* b = queries_.fragments[vector + i + 1].at;
        // As in `score_codes`, rows 8 to 15 hold the low bytes if there is only one half.
        if constexpr (kHalves == 1) {
          add(sums[0], {{a[0], a[2], b[0], b[2]}});
        } else {
          add(sums[0], {{a[0], a[1], b[0], b[1]}});
          add(sums[1], {{a[2], a[3], b[2], b[3]}});
        }
        add(sums[kHalves], kStoresRemainders<kSize> ? load<4>(stored_remainders(vector + i))
                                                    : remainders(vector + i));
      }
    }
    const float step = center_step(static_cast<uint8_t>(tile[kTile.center_low()]));
    Pack<float, kHalves> products;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const int *high = sums[0].at + 2 * half,
                *low = kHalves == 1 ? high + 2 : sums[1].at + 2 * half;
      const auto column = [&](int i) -> float {
        return 256 * high[i] + low[i] + queries_.zero_points[half];
      };
      const float rest = sums[kHalves].at[2 * half] + queries_.remainder_zero_points[half];
      products.at[half] =
          (256 * column(0) + (column(1) + rest * (256 / Queries<F>::kRemainderUnit))) * step;
    }
    return products;
  }

  // Calls `apply(element, the scale of its key, its half)` for each of this lane's elements.
  template <class Apply>
  __device__ static void with_scales(Accumulator (&columns)[kKeys / 8], uint32_t scales,
                                     Apply apply) {
    scales += threadIdx.x % kWarp / 8 * kVectorBytes;  // All 8 rows of a matrix are the same.
#pragma unroll
    for (int done = 0; done < kKeys / 8; done += 4) {
      const Fragment words = load_matrices<false>(scales + done * kVectorBytes);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto pair = unpack_pair<__nv_bfloat16>(words.at[i]);
#pragma unroll
        for (int j = 0; j < 2 * kHalves; ++j) apply(columns[done + i].at[j], pair.at[j % 2], j / 2);
      }
    }
  }

  // Read as a float16, a value's code is that multiple of 2^-24 in a low byte, and of 2^-16 in a
  // high byte. Its zero point is summed by one more product, and subtracted at the end.
  //
  // Tensor cores truncate as they add, which would bias a long sum of codes that are all positive.
  // So odd tokens store their values negated, and here their codes get a minus sign.
  __device__ void add_value_codes(const Accumulator (&weights)[kKeys / 8], uint32_t codes) {
    using Rows = CodeRows<kSize>;
    constexpr uint32_t kMinus = 0x80000000, kLow = kValueMask * 0x10001;
    constexpr uint32_t kZeroPoints = uint32_t(kValueZero * 256) * 0x10001 | kMinus;
    const int lane = threadIdx.x % kWarp;
    codes += Rows::offset(lane % 16, lane / 16);
#pragma unroll
    for (int run = 0; run < kKeys / kMmaKeys; ++run) {
      const Fragment p = rounded<__half>(weights + 2 * run);
      // With one half, the odd dimensions use the idle rows 8 to 15, which saves registers.
      const Fragment for_odd = kHalves == 1 ? Fragment{{0, p.at[0], 0, p.at[2]}} : p;
      mma<__half>(zero_points_[0], p, kZeroPoints, kZeroPoints);
#pragma unroll
      for (int vector = 0; vector < F::kHeadVectors; vector += 2) {
        const Fragment v =
            load_matrices<true>(Rows::right_of(codes, vector) + run * kMmaKeys * kSize);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint32_t mask = kLow << i % 2 * 8;
          mma<__half>(sums_[(2 * vector + i) * kHalves / 2], i % 2 ? for_odd : p,
                      and_or(v.at[i & 2], mask, kMinus), and_or(v.at[i | 1], mask, kMinus));
        }
      }
    }
  }

  // Swaps the bit that selects an element of the pair with bit `delta` of the lane, and applies
  // the Hadamard transform over the bit that came from the lane.
  __device__ static void transform_across(float (&pair)[2], int delta) {
    const bool is_upper = threadIdx.x & delta;
    const float kept = is_upper ? pair[1] : pair[0];
    const float other = __shfl_xor_sync(kAllLanes, is_upper ? pair[0] : pair[1], delta);
    pair[0] = kept + other, pair[1] = (kept - other) * (is_upper ? -1 : 1);
  }

  const Queries<F>& queries_;
  Softmax& softmax_;
  Accumulator sums_[kSize / 16 * kHalves] = {}, zero_points_[1] = {};
};

}  // namespace kvslice
