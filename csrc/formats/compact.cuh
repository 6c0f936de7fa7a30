// This is the codec of the compact formats, which store each rotated key and value as integer codes
// and a scale. docs/compact.md specifies the bytes.
#pragma once

#include <cmath>

#include "formats/codec.cuh"
#include "formats/rotation.cuh"

namespace kvslice {

// This element type selects a compact cache with 8-bit keys and values of `kValueBits` bits.
template <int kValueBits>
struct Compact {
  uint8_t byte;
};

template <class Element>
constexpr int kCompactValueBits = 0;
template <int kValueBits>
constexpr int kCompactValueBits<Compact<kValueBits>> = kValueBits;

// `centered_codes` returns its results multiplied by this factor.
constexpr float kCodeUnit = 0x1p-9f;

// Converts two codes, one in the low byte of each half of `bytes`, to two exact 16-bit floats, with
// the zero point subtracted, times `sign`. With 4 bits, `nibble` selects the half of each byte.
//
// Read as a 16-bit float, a byte is that multiple of the smallest subnormal number. So one fused
// multiply-add both scales it and subtracts the zero point.
template <class Half, int kBits>
__device__ inline uint32_t centered_codes(uint32_t bytes, int nibble = 0, float sign = 1) {
  constexpr bool kIsFloat16 = std::is_same_v<Half, __half>;
  using Pair = std::conditional_t<kIsFloat16, __half2, __nv_bfloat162>;
  constexpr float kZeroPoint = ((1 << kBits) - 1) / 2.f * kCodeUnit;
  const auto twice = [&](float x) {
    if constexpr (kIsFloat16) {
      return __float2half2_rn(sign * x);
    } else {
      return __float2bfloat162_rn(sign * x);
    }
  };
  if constexpr (kBits == 4) bytes &= 0x000f000f << 4 * nibble;
  const float factor = (kIsFloat16 ? 0x1p15f : 0x1p124f) / (nibble ? 16 : 1);
  return bit_cast<uint32_t>(__hfma2(bit_cast<Pair>(bytes), twice(factor), twice(-kZeroPoint)));
}

// This reads or writes one head's key or value in a compact cache. Each of its lanes holds N
// adjacent elements of the head's first half, and the same N of its second half. The whole warp
// must make each call, including lanes that have no slot.
template <int kSize, int N>
class CompactHead {
 public:
  using Elements = Pack<float, 2 * N>;

  static constexpr int kLanes = kSize / (2 * N);

  // With a negative `index`, nothing is written, and zeros are read.
  __device__ CompactHead(const CompactCache& cache, int index, const Divider& block_size,
                         uint32_t head, bool is_value)
      : has_nibbles_(is_value && cache.tile.value_bits == 4), exists_(index >= 0) {
    const CompactTile layout{kSize, cache.tile.value_bits};
    const Division slot = divide(max(index, 0), block_size);
    char* const tile = cache.data + slot.quotient * cache.block + head * cache.head +
                       slot.remainder / kTileTokens * layout.bytes();
    const uint32_t row = slot.remainder % kTileTokens;
    codes_ = reinterpret_cast<uint8_t*>(tile) +
             ((is_value ? layout.values() : 0) + row * (has_nibbles_ ? kHalf : kSize) + lane() * N);
    scale_ = reinterpret_cast<float*>(tile + layout.scales()) + (is_value * kTileTokens + row);
  }

  __device__ void write(Elements x) const {
    flip(x);
    hadamard<kLanes>(x);
    float abs_max = 0;
#pragma unroll
    for (float each : x.at) abs_max = max_or_nan(abs_max, fabsf(each));
#pragma unroll
    for (uint32_t delta = 1; delta < kLanes; delta *= 2) {
      abs_max = max_or_nan(abs_max, __shfl_xor_sync(kAllLanes, abs_max, delta));
    }
    if (!exists_) return;
    if (lane() == 0)
      *scale_ = abs_max < 0x1p126f ? abs_max * (has_nibbles_ ? kInverseRoot<kSize> / 7.5f
                                                             : kInverseRoot<kSize> / 127.5f)
                                   : NAN;

    // Adding 2^23 while rounding down leaves the floor in the float's low bits. Every code is then
    // in range, so none needs a clamp.
    const float factor = fminf(__fdividef(zero_point(), abs_max), FLT_MAX),
                bias = 0x1p23f + (zero_point() + 0.5f);
    Codes codes[2];
#pragma unroll
    for (int i = 0; i < 2 * N; i += 2) {
      const auto code = [&](int j) { return bit_cast<uint32_t>(__fmaf_rd(x.at[j], factor, bias)); };
      const uint32_t pair = __byte_perm(code(i), code(i + 1), 0x40);
      uint32_t& word = codes[i / N].at[i % N / 4];
      word = i % N % 4 ? __byte_perm(word, pair, 0x5410) : pair;
    }
    if (has_nibbles_) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        codes[0].at[i] = (codes[0].at[i] & 0x0f0f0f0f) | (codes[1].at[i] << 4 & 0xf0f0f0f0);
      }
    } else {
      store(codes_ + kHalf, bit_cast<Pack<uint8_t, N>>(codes[1]));
    }
    store(codes_, bit_cast<Pack<uint8_t, N>>(codes[0]));
  }

  // `fetch` only issues the loads, so that those of a key and a value are in flight together.
  struct Fetched {
    Pack<uint32_t, (N + 3) / 4> codes[2];
    float scale;
  };

  __device__ Fetched fetch() const {
    if (!exists_) return {};
    return {{load_words<N>(codes_), load_words<N>(codes_ + (has_nibbles_ ? 0 : kHalf))}, *scale_};
  }

  __device__ Elements decode(Fetched fetched) const {
    if (has_nibbles_) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) {
        fetched.codes[0].at[i] &= 0x0f0f0f0f;
        fetched.codes[1].at[i] = fetched.codes[1].at[i] >> 4 & 0x0f0f0f0f;
      }
    }
    Elements x;
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      // The second byte of the float 2^15 has a unit of 1, so a code placed there is added to
      // 2^15. The lowest byte holds the fraction, so subtracting the zero point is exact.
      const uint32_t word = fetched.codes[i / N].at[i % N / 4];
      x.at[i] = bit_cast<float>(__byte_perm(word, 0x47000000, 0x7404 + i % 4 * 16)) -
                (0x1p15f + zero_point());
    }
    hadamard<kLanes>(x);
    flip(x);
#pragma unroll
    for (float& each : x.at) each *= fetched.scale * kInverseRoot<kSize>;
    return x;
  }

 private:
  static constexpr int kHalf = kSize / 2, kWords = (N + 3) / 4;
  using Codes = Pack<uint32_t, kWords>;

  __device__ uint32_t lane() const { return threadIdx.x & (kLanes - 1); }
  __device__ float zero_point() const { return has_nibbles_ ? 7.5f : 127.5f; }

  __device__ void flip(Elements& x) const {
    flip_signs<N>(x.at, signs_from<0, kHalf>(lane() * N));
    flip_signs<N>(x.at + N, signs_from<kHalf, kHalf>(lane() * N));
  }

  const bool has_nibbles_, exists_;
  uint8_t* codes_;
  float* scale_;
};

}  // namespace kvslice
