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
using CodeTraits = KernelTraits<Compact<8>, kSize>;

// This presents a centre's high and low bytes as the even and the odd keys of a product.
template <int kSize>
struct CenterRows {
  static constexpr int kRowBytes = 0;

  __device__ static uint32_t offset(uint32_t row, uint32_t vector) {
    return row % 2 * kSize + vector * kVectorBytes;
  }
  __device__ static uint32_t right_of(uint32_t address, uint32_t vectors) {
    return address + vectors * kVectorBytes;
  }
};

// If `kHalves` is 1, only rows 0 to 7 are used.
template <int kSize, int kHalves>
class CodeAttention {
 public:
  using F = CodeTraits<kSize>;
  using Output = Accumulator[kSize / 8];
  // A warp takes this many keys at once. Long heads have half as many tiles in a stage as warps.
  static constexpr int kKeys = std::min(kInt4Tokens, Int4Stages<kSize>::kCodeKeys / kGroupWarps);

  __device__ CodeAttention(const Queries<F>& queries, Softmax& softmax, Output& out)
      : queries_(queries), softmax_(softmax), out_(out) {}

  // Attends to the keys from `key` on, which lie in this tile from `row` on.
  __device__ void add(const AttentionArgs& args, const WorkItem& item, int first_row, int key,
                      const char* tile, int row) {
    constexpr Int4Tile kTile{kSize};
    const uint32_t start = shared_address(tile), codes = start + row * kSize;
    const uint32_t scales = start + kTile.scales() + row * sizeof(__nv_bfloat16);
    Accumulator center[2] = {}, scores[kKeys / 8] = {};
    WarpProducts<F, CenterRows<kSize>, 1>::template score_codes<kHalves>(center, queries_,
                                                                         start + kTile.center());
    WarpProducts<F, CodeRows<kSize>, kKeys / kMmaKeys>::template score_codes<kHalves>(
        scores, queries_, codes);
    const float step = center_step(static_cast<uint8_t>(tile[kTile.center_low()]));
    const float* const bytes = center[0].at;
    const float offsets[] = {(256 * bytes[0] + bytes[1]) * step,
                             (256 * bytes[2] + bytes[3]) * step};
    with_scales(scores, scales, [&](float& x, float by, int half) { x = x * by + offsets[half]; });

    RowScales& row_scales = softmax_.row_scales;
    softmax_.exponentiate<F, kHalves>(scores, args, item, first_row, key,
                                      [&](const auto& by) { row_scales.rescale(by); });
    with_scales(scores, scales + kInt4Tokens * sizeof(__nv_bfloat16),
                [](float& x, float by, int) { x *= by; });
    row_scales.normalize<kHalves>(scores, [&](const auto& by) {
      scale_rows<kHalves>(out_, by);
      scale_rows<kHalves>(zero_points_, by);
    });
    add_value_codes(scores, codes);
  }

  // Turns the sums of codes into sums of values, in the layout of a 16-bit cache's accumulators.
  // The recent tokens can then be added to them, and the combine kernel needs no rotation.
  __device__ void rotate_back() {
    constexpr int kDimBlocks = kSize / 16;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const float unit = softmax_.row_scales.of_row.at[half] * (kInverseRoot<kSize> * 0x1p16f);
      const float zero_point = zero_points_[0].at[2 * half] * unit;
      // Element i of `x[block][parity]` begins as dimension 4t + 2i + parity of its block of 16.
      float x[kDimBlocks][2][2];
#pragma unroll
      for (int i = 0; i < 4 * kDimBlocks; ++i) {
        const float sum = out_[i / 2].at[2 * half + i % 2];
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
        float* const pair = out_[i].at + 2 * half;
        pair[0] = x[i / 2][0][i % 2], pair[1] = x[i / 2][1][i % 2];
        flip_signs<2>(pair, signs_from<0, kSize>(i / 4 * 32) >> 2 * lane_column() >> i % 4 * 8);
      }
    }
  }

 private:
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
      mma<__half>(zero_points_[0], p, kZeroPoints, kZeroPoints);
#pragma unroll
      for (int vector = 0; vector < F::kHeadVectors; vector += 2) {
        const Fragment v =
            load_matrices<true>(Rows::right_of(codes, vector) + run * kMmaKeys * kSize);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const uint32_t mask = kLow << i % 2 * 8;
          mma<__half>(out_[2 * vector + i], p, and_or(v.at[i & 2], mask, kMinus),
                      and_or(v.at[i | 1], mask, kMinus));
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
  Output& out_;
  Accumulator zero_points_[1] = {};
};

}  // namespace kvslice
