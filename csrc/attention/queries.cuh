// These types load 16 rows of a work item's queries as the left operand of `mma`.
#pragma once

#include "attention/layout.cuh"

namespace kvslice {

// These point to this lane's part of its two query rows. A row past the item's last is null. On a
// quantised cache, a lane holds four adjacent dimensions out of every 16, to match the keys.
template <class F>
struct RowPointers {
  const char* of[2];

  // Returns the first of the two dimensions in word `2 * second + half` of a fragment.
  __device__ static int dimension(int dim_block, int second) {
    return 16 * dim_block +
           (F::kIsQuantized ? 4 * lane_column() + 2 * second : 2 * lane_column() + 8 * second);
  }

  __device__ static int element_bytes(const AttentionArgs& args) {
    return F::kIsFp8 && args.query_is_fp8 ? 1 : 2;
  }

  RowPointers() = default;
  __device__ RowPointers(const AttentionArgs& args, const WorkItem& item, int kv_head,
                         int first_row, int rows = kWarpRows) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Division row = divide(first_row + 8 * half + lane_row(), args.group);
      of[half] = nullptr;
      if (row.quotient >= item.tokens || 8 * half >= rows) continue;
      const uint32_t token = is_shared(item)
                                 ? args.plan.members[item.first_member + row.quotient].token
                                 : item.first_token + row.quotient;
      const uint32_t head = kv_head * args.group.divisor + row.remainder;
      const int64_t first = token * args.query.token + head * args.query.head + dimension(0, 0);
      of[half] = static_cast<const char*>(args.query.data) + first * element_bytes(args);
    }
  }
};

// This selects the form in which a compact cache's queries meet its keys. As an integer, an element
// has two signed bytes. Words 0 and 1 of a fragment then hold the high bytes, and words 2 and 3
// hold the low bytes.
enum class QueryForm {
  kFloats,
  kIntegers,  // The elements have 15 bits, and the key codes need no conversion.
  kHighByte,  // The elements have 16 bits, and the scores use only the high bytes.
};

template <class F>
struct Queries {
  static constexpr int kDimBlocks = F::kSize / 16;

  Fragment fragments[kDimBlocks] = {};
  // In the integer product, this zero-point correction turns a row's product with the unsigned
  // codes into its product with the centred codes.
  int zero_points[2];
  // These hold what the rounding of row g to 15 bits lost, as signed bytes in units of
  // 1 / `kRemainderUnit`, and their zero-point correction. Only kvslice_int4 has them.
  static constexpr float kRemainderUnit = 254;
  uint32_t remainders[kDimBlocks];
  int remainder_zero_point;

  Queries() = default;

  // This issues the loads, and does not wait for them. Call `convert` before the first use.
  __device__ Queries(const AttentionArgs& args, const RowPointers<F>& pointers) {
    const int bytes = RowPointers<F>::element_bytes(args);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!pointers.of[half]) continue;
#pragma unroll
      for (int i = 0; i < kDimBlocks; ++i) {
        const char* from = pointers.of[half] + 16 * i * bytes;
        fragments[i].at[half] = load_words<4>(from).at[0];
        if (bytes == 2)
          fragments[i].at[2 + half] = load_words<4>(from + (F::kIsQuantized ? 4 : 16)).at[0];
      }
    }
  }

  // Converts the queries to the type that the keys are multiplied in, and folds the conversion's
  // factor into each row's softmax scale. If `kHalves` is 1, only rows 0 to 7 are used.
  template <int kHalves = 2, QueryForm kForm = QueryForm::kFloats>
  __device__ void convert(const AttentionArgs& args, float (&scales)[2]) {
    if constexpr (F::kIsCompact) {
      rotate<kHalves, kForm>(args.dtype, scales);
    } else if (F::kIsFp8 && args.query_is_fp8) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) convert_e4m3(half);
    } else if (F::kIsFp8 && args.dtype == Dtype::kBfloat16) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) scales[half] *= normalize_to_float16(half);
    }
  }

  // Copies rows 0 to 7 to new registers, with a shuffle that ptxas cannot remove. Products with 8
  // and with 16 rows need the words in different orders. On Blackwell, ptxas would otherwise keep
  // the first order for both, and long heads would spill.
  __device__ void move_first_half() {
#pragma unroll
    for (int i = 0; i < 2 * kDimBlocks; ++i) {
      uint32_t& word = fragments[i / 2].at[i % 2 * 2];
      word = __shfl_xor_sync(kAllLanes, word, 0);
    }
  }

 private:
  __device__ void convert_e4m3(int half) {
#pragma unroll
    for (Fragment& each : fragments) {
      const auto pairs = e4m3_to_half(each.at[half]);
      each.at[half] = pairs.at[0], each.at[2 + half] = pairs.at[1];
    }
  }

  // float16 has a narrow range, so each row is multiplied by the power of two that brings its
  // largest element to about 2^14. Every bfloat16 above 2^-31 of that element then converts
  // exactly.
  struct Normalization {
    float factor, inverse;

    // `exponent` holds the biased exponent of the largest of this lane's elements.
    __device__ explicit Normalization(uint32_t exponent) {
      for (int delta : {1, 2})
        exponent = max(exponent, __shfl_xor_sync(kAllLanes, exponent, delta));
      constexpr int kBias = 127, kLargestShift = 116;
      const int shift = min(kBias + 14 - static_cast<int>(exponent), kLargestShift);
      factor = bit_cast<float>((kBias + shift) << 23);
      inverse = exponent > 2 * kBias ? NAN : bit_cast<float>((kBias - shift) << 23);
    }
  };

  // Converts a bfloat16 row to float16, and returns the factor that undoes its normalisation.
  __device__ float normalize_to_float16(int half) {
    __nv_bfloat162 magnitudes = {};
#pragma unroll
    for (int i = 0; i < 2 * kDimBlocks; ++i) {
      const uint32_t word = fragments[i / 2].at[i % 2 * 2 + half];
      magnitudes = __hmax2(magnitudes, __habs2(bit_cast<__nv_bfloat162>(word)));
    }
    const auto [factor, inverse] =
        Normalization(bit_cast<uint16_t>(__hmax(magnitudes.x, magnitudes.y)) >> 7);
#pragma unroll
    for (int i = 0; i < 2 * kDimBlocks; ++i) {
      uint32_t& word = fragments[i / 2].at[i % 2 * 2 + half];
      if constexpr (F::kSize > kLongestWholeHead) {
        // This product is exact too. It keeps ptxas from unpacking the whole row while it waits for
        // the factor, which would exhaust the registers.
        const auto pair = __hmul2(bit_cast<__nv_bfloat162>(word), __float2bfloat162_rn(factor));
        word = pack_pair<__half>(pair.x, pair.y);
      } else {
        const auto pair = unpack_pair<__nv_bfloat16>(word);
        word = pack_pair<__half>(pair.at[0] * factor, pair.at[1] * factor);
      }
    }
    return inverse;
  }

  // Applies the sign flips and the Hadamard transform within each block of 16 dimensions. A block
  // spans four lanes, so this uses mma with the 16 x 16 Hadamard matrix. `rotated[i][j]` gets
  // dimension 16i + 4t + 2j and the next.
  template <class Half>
  __device__ void rotate_within_blocks(Accumulator (&rotated)[kDimBlocks][2]) const {
    constexpr uint32_t kSigns = 0x80008000;
    const uint32_t g = lane_row(), t = lane_column();
    const uint32_t entries = pack_pair<Half>(1, 1) ^ g << 31 ^ __popc(t & g / 2) % 2 * kSigns;
#pragma unroll
    for (int i = 0; i < kDimBlocks; ++i) {
      // The multiplications below move two sign bits to the top bits of a word's two halves.
      const uint32_t signs = signs_from<0, F::kSize>(16 * i) >> 4 * t;
      const uint32_t first = entries ^ (signs & 3) * 0x40008000 & kSigns;
      const uint32_t second = entries ^ (signs & 12) * 0x10002000 & kSigns;
      mma<Half>(rotated[i][0], fragments[i], first, second);
      mma<Half>(rotated[i][1], fragments[i], first, second ^ kSigns);
    }
  }

  // Rotates the queries as the keys were rotated. The rotation is orthogonal, so the scores are
  // unchanged.
  template <int kHalves, QueryForm kForm>
  __device__ void rotate(Dtype dtype, float (&scales)[2]) {
    Accumulator rotated[kDimBlocks][2] = {};
    dtype == Dtype::kHalf ? rotate_within_blocks<__half>(rotated)
                          : rotate_within_blocks<__nv_bfloat16>(rotated);
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const auto at = [&](int dim_block, int i) -> float& {
        return rotated[dim_block][i / 2].at[2 * half + i % 2];
      };
      float maxima[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        hadamard<kDimBlocks>([&](int dim_block) -> float& { return at(dim_block, i); });
#pragma unroll
        for (int dim_block = 0; dim_block < kDimBlocks; ++dim_block)
          maxima[i] = max_or_nan(maxima[i], fabsf(at(dim_block, i)));
      }
      const float abs_max =
          max_or_nan(max_or_nan(maxima[0], maxima[1]), max_or_nan(maxima[2], maxima[3]));
      const auto [factor, inverse] = Normalization(bit_cast<uint32_t>(abs_max) >> 23);
      float unit = 1 / kCodeUnit;
      if constexpr (kForm == QueryForm::kIntegers) {
        round_to_integers(half, at, factor / 2);
        if constexpr (F::kHasCenters) keep_remainders(at, factor / 2);
        unit = 2;
      } else if constexpr (kForm == QueryForm::kHighByte) {
        // The row's largest element gets the high byte 127.
        unit = fmaxf(max_across_row(abs_max) * factor, 0x1p14f) * (1.f / 127);
        round_to_integers(half, at, factor * (256 * inverse_of(unit)));
      } else {
#pragma unroll
        for (int i = 0; i < 4 * kDimBlocks; i += 2) {
          fragments[i / 4].at[i % 4 + half] =
              pack_pair<__half>(at(i / 4, i % 4) * factor, at(i / 4, i % 4 + 1) * factor);
        }
      }
      scales[half] *= inverse * (kInverseRoot<F::kSize> * unit);
    }
  }

  // Adding this bias leaves the rounded integer in the float's low bits. The 128 makes the low byte
  // a signed number.
  static constexpr float kBias = 0x1.8p23f + 128;

  template <class At>
  __device__ void round_to_integers(int half, At at, float factor) {
    uint32_t sum = 0 - bit_cast<uint32_t>(float{kBias}) * (4 * kDimBlocks);
#pragma unroll
    for (int dim_block = 0; dim_block < kDimBlocks; ++dim_block) {
      uint32_t bits[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        sum += bits[i] = bit_cast<uint32_t>(fmaf(at(dim_block, i), factor, kBias));
      const uint32_t first = __byte_perm(bits[0], bits[1], 0x5140);
      const uint32_t last = __byte_perm(bits[2], bits[3], 0x5140);
      fragments[dim_block].at[half] = __byte_perm(first, last, 0x7632);
      fragments[dim_block].at[2 + half] = __byte_perm(first, last, 0x5410) ^ 0x80808080;
    }
    for (int delta : {1, 2}) sum += __shfl_xor_sync(kAllLanes, sum, delta);
    zero_points[half] = static_cast<int>(sum) * -255 / 2;
  }

  template <class At>
  __device__ void keep_remainders(At at, float factor) {
    int sum = 0;
#pragma unroll
    for (int dim_block = 0; dim_block < kDimBlocks; ++dim_block) {
      uint32_t bits[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float x = at(dim_block, i), lost = fmaf(x, factor, kBias - fmaf(x, factor, kBias));
        bits[i] = bit_cast<uint32_t>(fmaf(lost, kRemainderUnit, 0x1.8p23f));
      }
      const uint32_t word = __byte_perm(__byte_perm(bits[0], bits[1], 0x40),
                                        __byte_perm(bits[2], bits[3], 0x40), 0x5410);
      remainders[dim_block] = word;
      sum = __dp4a(static_cast<int>(word), 0x01010101, sum);
    }
    for (int delta : {1, 2}) sum += __shfl_xor_sync(kAllLanes, sum, delta);
    remainder_zero_point = sum * -255 / 2;
  }
};

}  // namespace kvslice
