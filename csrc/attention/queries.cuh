// Loads 16 rows of a work item's queries as the left operand of `mma`.
#pragma once

#include "attention/layout.cuh"

namespace kvslice {

// What an item needs from global memory besides its queries, keys and values.
struct ItemInputs {
  Member member = {};
  float query_scale, key_scale, value_scale;

  // This only starts the loads.
  __device__ ItemInputs(const AttentionArgs& args, const WorkItem& item) {
    const auto of = [](const Scale& scale) {
      return scale.data ? scale.data[own_kv_head() * scale.head] : 1;
    };
    if (thread_index() < item.tokens)
      member = args.plan.members[item.first_member + thread_index()];
    query_scale = of(args.query_scale), key_scale = of(args.key_scale);
    value_scale = of(args.value_scale);
  }

  // Call this once no warp still ends the previous item. Returns the scale of the scores.
  __device__ float publish(const AttentionArgs& args) const {
    shared_memory().members[thread_index()] = member;
    if (thread_index() == 0) shared_memory().value_scale = value_scale;
    return args.scale * query_scale * key_scale;
  }
};

// Where this lane's part of its two rows begins in the query; null for a row past the item's last.
// With an fp8 cache, a lane holds four adjacent dimensions of each 16, as it does of the keys.
template <class F>
struct RowPlaces {
  const char* of[2];

  // The first of the two dimensions in word `2 * second + half` of a fragment.
  __device__ static int dimension(int step, int second) {
    return 16 * step +
           (F::kIsFp8 ? 4 * lane_column() + 2 * second : 2 * lane_column() + 8 * second);
  }

  __device__ static int element_bytes(const AttentionArgs& args) {
    return F::kIsFp8 && args.query_is_fp8 ? 1 : 2;
  }

  RowPlaces() = default;
  __device__ RowPlaces(const AttentionArgs& args, const WorkItem& item, int first_row) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Division row = divide(first_row + 8 * half + lane_row(), args.group);
      of[half] = nullptr;
      if (row.quotient >= item.tokens) continue;
      const uint32_t token = is_shared(item)
                                 ? args.plan.members[item.first_member + row.quotient].token
                                 : item.first_token + row.quotient;
      const uint32_t head = own_kv_head() * args.group.divisor + row.remainder;
      const int64_t first = token * args.query.token + head * args.query.head + dimension(0, 0);
      of[half] = static_cast<const char*>(args.query.data) + first * element_bytes(args);
    }
  }
};

template <class F>
struct Queries {
  static constexpr int kSteps = F::kSize / 16;

  Fragment fragments[kSteps] = {};

  Queries() = default;

  // This only starts the loads. Call `convert` before the first use.
  __device__ Queries(const AttentionArgs& args, const RowPlaces<F>& places) {
    const int bytes = RowPlaces<F>::element_bytes(args);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!places.of[half]) continue;
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        const char* from = places.of[half] + 16 * i * bytes;
        fragments[i].at[half] = load_words<4>(from).at[0];
        if (bytes == 2)
          fragments[i].at[2 + half] = load_words<4>(from + (F::kIsFp8 ? 4 : 16)).at[0];
      }
    }
  }

  // Brings the queries to the keys' type, and multiplies each row's scale by what that takes.
  // If `kHalves` is 1, only rows 0 to 7 count.
  template <int kHalves = 2>
  __device__ void convert(const AttentionArgs& args, float (&scales)[2]) {
    if (F::kIsFp8 && args.query_is_fp8) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) widen_bytes(half);
    } else if (F::kIsFp8 && args.dtype == Dtype::kBfloat16) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) scales[half] *= normalize_to_float16(half);
    }
  }

 private:
  __device__ void widen_bytes(int half) {
#pragma unroll
    for (Fragment& each : fragments) {
      const auto pairs = widen_e4m3(each.at[half]);
      each.at[half] = pairs.at[0], each.at[2 + half] = pairs.at[1];
    }
  }

  // bfloat16 has a wider range than float16. A power of two moves the row's largest element to
  // 2^14, which keeps exact every element above 2^-31 of it. Returns the inverse of that power.
  __device__ float normalize_to_float16(int half) {
    __nv_bfloat162 sizes = {};
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      const uint32_t word = fragments[i / 2].at[i % 2 * 2 + half];
      sizes = __hmax2(sizes, __habs2(bit_cast<__nv_bfloat162>(word)));
    }
    uint32_t exponent = bit_cast<uint16_t>(__hmax(sizes.x, sizes.y)) >> 7;
    for (int step : {1, 2}) exponent = max(exponent, __shfl_xor_sync(kAllLanes, exponent, step));
    constexpr int kBias = 127, kLargestShift = 64;
    const int shift = min(kBias + 14 - static_cast<int>(exponent), kLargestShift);
    const float factor = bit_cast<float>((kBias + shift) << 23);
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) {
      uint32_t& word = fragments[i / 2].at[i % 2 * 2 + half];
      const auto pair = unpack_pair<__nv_bfloat16>(word);
      word = pack_pair<__half>(pair.at[0] * factor, pair.at[1] * factor);
    }
    return bit_cast<float>((kBias - shift) << 23);
  }
};

}  // namespace kvslice
