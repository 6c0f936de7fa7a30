// `CodeSoftmax` is the part of attention to tiles of kvslice_int4 that lies around the two products
// with the codes. It prepares the queries, applies the centres and the scales, and rotates back.
//
// A byte is a key's code, so the scores are integer products with no unpacking. The byte's low bits
// are the value's code, which one mask turns into a float16. The product with the values is
// transposed: they are its left operand, so that 8 query rows fill its right one.
#pragma once

#include "attention/int4/stream.cuh"
#include "attention/narrow/attend.cuh"
#include "formats/int4.cuh"

namespace kvslice {

// Tensor cores truncate as they add, which would bias a long sum of codes that are all positive. So
// odd tokens store their values negated, and their codes get this sign.
constexpr uint32_t kOddTokenSign = 0x80000000;
// One ldmatrix loads a vector of this many keys, and one fragment holds their weights.
constexpr int kFragmentKeys = 2 * kMmaKeys;

// Loads 16 dimensions of 32 keys' value codes as two left operands. Lane i gives the address in key
// i. Row g is dimension 2g in units of 2^-24, and row g + 8 is dimension 2g + 1 in units of 2^-16.
__device__ inline void load_value_codes(Fragment* operands, uint32_t address) {
  const Fragment bytes = load_matrices<true>(address);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    operands[i / 4].at[i % 4] =
        and_or(bytes.at[i / 2], kValueMask * 0x10001 << i % 2 * 8, kOddTokenSign);
  }
}

// Multiplies the sums of rows 2t and 2t + 1, which are columns of the transposed product.
__device__ inline void scale_columns(Accumulator& sums, Pack<float, 2> factors) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sums.at[i] *= factors.at[i % 2];
}

// This serves one warp's 8 rows.
template <int kSize>
class CodeSoftmax {
 public:
  using F = CodeTraits<kSize>;

  const uint32_t thread = thread_index(), lane = thread % kWarp;

  __device__ CodeSoftmax(const AttentionArgs& args, Queries<F>& queries, Softmax& softmax)
      : queries_(queries), softmax_(softmax) {
    queries.template convert<1, QueryForm::kIntegers>(args, softmax.scales);
  }

  // Returns the scores' left operand for this vector of the codes and the next. Rows 0 to 7 hold
  // the queries' high bytes, and rows 8 to 15 their low bytes.
  __device__ Fragment query_bytes(int vector) const {
    const uint32_t *a = queries_.fragments[vector].at, *b = queries_.fragments[vector + 1].at;
    return {{a[0], a[2], b[0], b[2]}};
  }

  // Returns the row's product with the centre of tile `first` + t % `kTiles`, in lane 4g + t. The
  // high and the low bytes are the even and the odd columns. A centre can be far larger than the
  // keys' spread around it, so this product also uses the queries' remainders.
  template <int kTiles>
  __device__ float score_centers(Int4Stage<kSize> stage, int first) const {
    const uint32_t row = shared_address(stage.center(first + lane / 2 % kTiles)) + lane % 2 * kSize;
    Pack<int, 4> sums = {}, rest[2] = {};
#pragma unroll
    for (int vector = 0; vector < F::kHeadVectors; vector += 4) {
      const Fragment bytes = load_matrices<false>(row + (vector + lane / 8) * kVectorBytes);
      // Rows 8 to 15 hold the remainders of the next two vectors, so each product uses one half.
      const uint32_t* r = queries_.remainders + vector;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        mma_bytes(sums, query_bytes(vector + 2 * i), bytes.at[2 * i], bytes.at[2 * i + 1]);
        mma_bytes(rest[i], {{r[0], r[2], r[1], r[3]}}, bytes.at[2 * i], bytes.at[2 * i + 1]);
      }
    }
    const float step = center_step(uint8_t(stage.center(first + lane % kTiles)[kSize]));
    const float remainder = rest[0].at[0] + rest[1].at[2] + queries_.remainder_zero_point;
    return (256 * joined(sums, 0) +
            (joined(sums, 1) + remainder * (256 / Queries<F>::kRemainderUnit))) *
           step;
  }

  // Turns the products with the codes of keys [key, key + 8N) into weights for the values' codes.
  // `scales` is the address of the first key's scale. If the sums of the earlier values' codes must
  // be rescaled, the whole warp calls `rescale` with the factor for row g.
  template <int N, class Rescale>
  __device__ void weigh(Fragment (&weights)[N / 4], const Pack<int, 4> (&products)[N], float center,
                        uint32_t scales, const AttentionArgs& args, const WorkItem& item,
                        int first_row, int key, Rescale rescale) {
    Accumulator scores[N] = {};
    each_scale<N>(scales, [&](int column, int i, float scale) {
      scores[column].at[i] = joined(products[column], i) * scale + center;
    });
    RowScales& row_scales = softmax_.row_scales;
    softmax_.exponentiate<F, 1>(scores, args, item, first_row, key,
                                [&](const auto& by) { row_scales.rescale(by); });
    each_scale<N>(scales + kInt4Tokens * sizeof(__nv_bfloat16),
                  [&](int column, int i, float scale) { scores[column].at[i] *= scale; });
    row_scales.normalize<1>(scores, [&](const auto& by) {
      rescale(by.at[0]);
      scale_rows(zero_points_, by);
    });
#pragma unroll
    for (int i = 0; i < N; ++i) {
      weights[i / 4].at[i % 4] = pack_pair<__half>(scores[i].at[0], scores[i].at[1]);
    }
    // The values' zero point is summed by one more product, and subtracted at the end.
    constexpr uint32_t kZeroPoints = uint32_t(kValueZero * 256) * 0x10001 | kOddTokenSign;
#pragma unroll
    for (const Fragment& each : weights)
      mma<__half>(zero_points_[0], each, kZeroPoints, kZeroPoints);
  }

  // Hands one vector's sums to the warp that has their rows. `scratch` is a stage that no warp
  // reads.
  __device__ void store_sums(Int4Stage<kSize> scratch, int warp, int vector,
                             const Accumulator& sums) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float* const row = sums_of(scratch, kInt4WarpRows * warp + lane % 4 * 2 + i);
      store(row + 16 * vector + lane / 4 * 2, Pack<float, 2>{{sums.at[i], sums.at[2 + i]}});
    }
  }

  // Turns the stored sums of codes into sums of values, in the layout of a 16-bit cache's
  // accumulators. The recent tokens can then be added to them, and the combine needs no rotation.
  __device__ void rotate_back(Accumulator (&out)[kSize / 8], Int4Stage<kSize> scratch) const {
    constexpr int kDimBlocks = kSize / 16;
    const float unit = softmax_.row_scales.of_row.at[0] * (kInverseRoot<kSize> * 0x1p16f);
    const float zero_point = (zero_points_[0].at[0] + zero_points_[0].at[2]) * unit;
    // Element i of `x[block][parity]` begins as dimension 4t + 2i + parity of its block of 16.
    float x[kDimBlocks][2][2];
#pragma unroll
    for (int block = 0; block < kDimBlocks; ++block) {
      const Quad sums = load<kQuad>(sums_of(scratch, thread / 4) + 16 * block + lane % 4 * kQuad);
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        x[block][i % 2][i / 2] = sums.at[i] * (i % 2 ? unit : unit * 256) - zero_point;
      }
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
      out[i].at[0] = x[i / 2][0][i % 2], out[i].at[1] = x[i / 2][1][i % 2];
      flip_signs<2>(out[i].at, signs_from<0, kSize>(i / 4 * 32) >> lane % 4 * 2 >> i % 4 * 8);
    }
  }

 private:
  __device__ static float* sums_of(Int4Stage<kSize> scratch, int row) {
    constexpr int kStride = kSize + kQuad;  // The padding avoids bank conflicts.
    static_assert(kMaxInt4Rows * kStride * sizeof(float) <= Int4Stage<kSize>::kBytes);
    return reinterpret_cast<float*>(scratch.bytes) + row * kStride;
  }

  // Joins the products of the queries' high and low bytes with column 2t + i, and centres the
  // codes.
  __device__ float joined(const Pack<int, 4>& products, int i) const {
    return 256 * products.at[i] + products.at[2 + i] + queries_.zero_points[0];
  }

  // Calls `use(column, i, scale)` with the scale of key 8 * column + 2t + i.
  template <int N, class Use>
  __device__ void each_scale(uint32_t scales, Use use) const {
    scales += lane / 8 * kVectorBytes;  // All 8 rows of a matrix are the same.
#pragma unroll
    for (int done = 0; done < N; done += 4) {
      const Fragment words = load_matrices<false>(scales + done * kVectorBytes);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        use(done + i / 2, i % 2, unpack_pair<__nv_bfloat16>(words.at[i / 2]).at[i % 2]);
      }
    }
  }

  // Swaps the bit that selects an element of the pair with bit `delta` of the lane, and applies
  // the Hadamard transform over the bit that came from the lane.
  __device__ void transform_across(float (&pair)[2], int delta) const {
    const bool is_upper = lane & delta;
    const float kept = is_upper ? pair[1] : pair[0];
    const float other = __shfl_xor_sync(kAllLanes, is_upper ? pair[0] : pair[1], delta);
    pair[0] = kept + other, pair[1] = (kept - other) * (is_upper ? -1 : 1);
  }

  const Queries<F>& queries_;
  Softmax& softmax_;
  Accumulator zero_points_[1] = {};
};

}  // namespace kvslice
