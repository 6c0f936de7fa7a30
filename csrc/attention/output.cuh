// A result goes either to the workspace in float32, or normalised and rounded to the output.
#pragma once

#include "attention/softmax.cuh"

namespace kvslice {

constexpr int kQuad = 4;  // A quad is this many adjacent elements of a head.
using Quad = Pack<float, kQuad>;

// The workspace holds the unnormalised outputs [partials, heads, head size], followed by their
// softmax states [partials, heads].
__device__ inline float* partial_values(const AttentionArgs& args, int partial, int head) {
  return args.workspace + (int64_t{partial} * args.shape.query_heads + head) * args.shape.head_size;
}

__device__ inline SoftmaxState* partial_state(const AttentionArgs& args, int partial, int head) {
  return reinterpret_cast<SoftmaxState*>(partial_values(args, args.plan.max_partials, 0)) +
         int64_t{partial} * args.shape.query_heads + head;
}

__device__ inline float sink_of(const Sinks& sinks, int head) {
  const int64_t i = head * sinks.head;
  if (sinks.dtype == Dtype::kFloat) return static_cast<const float*>(sinks.data)[i];
  const uint32_t bits = static_cast<const uint16_t*>(sinks.data)[i];
  return sinks.dtype == Dtype::kHalf ? unpack_pair<__half>(bits).at[0]
                                     : unpack_pair<__nv_bfloat16>(bits).at[0];
}

// Returns the factor that normalises a row's accumulator, or 0 if the row has no keys. The sink is
// added to the row sum here. The thread with `writes_lse` also writes the row's log-sum-exp.
__device__ inline float normalizer(const AttentionArgs& args, SoftmaxState state, int token,
                                   int head, bool writes_lse) {
  float correction = 1;
  if (args.sinks.data) {
    const float sink = sink_of(args.sinks, head) * kLog2E, row_max = fmaxf(state.row_max, sink);
    correction = power_of_two(state.row_max - row_max);
    state = {row_max, state.row_sum * correction + power_of_two(sink - row_max)};
  }
  if (writes_lse && args.lse.data) {
    args.lse.data[token * args.lse.token + head * args.lse.head] =
        (state.row_max + __log2f(state.row_sum)) * (1 / kLog2E);
  }
  return state.row_sum == 0 ? 0 : __fdividef(correction, state.row_sum);
}

template <int N>
__device__ inline void store_rounded(const AttentionArgs& args, uint16_t* to,
                                     const Pack<float, N>& values) {
  Words<N * sizeof(uint16_t)> words;
#pragma unroll
  for (int i = 0; i < N / 2; ++i) {
    const float first = values.at[2 * i], second = values.at[2 * i + 1];
    words.at[i] = args.dtype == Dtype::kHalf ? pack_pair<__half>(first, second)
                                             : pack_pair<__nv_bfloat16>(first, second);
  }
  store(reinterpret_cast<uint32_t*>(to), words);
}

// This holds the destination of one row of an item, and the factor for the row's accumulator.
struct RowTarget {
  void* to;
  bool is_partial;
  float factor;

  // Several threads share a row. The one with `leads` writes its softmax state or its log-sum-exp.
  __device__ RowTarget(const AttentionArgs& args, const WorkItem& item, int kv_head, int row,
                       Member member, float value_scale, const SoftmaxState& state, bool leads) {
    const int head = kv_head * args.group.divisor + divide(row, args.group).remainder;
    factor = value_scale;
    is_partial = member.partial >= 0;
    if (is_partial) {
      to = partial_values(args, member.partial + item.split, head);
      if (leads) *partial_state(args, member.partial + item.split, head) = state;
    } else {
      to = address<uint16_t>(args.out, member.token, head, 0);
      factor *= normalizer(args, state, member.token, head, leads);
    }
  }

  // Stores `values(i)`, times the factor, at dimension `first` + i * `stride`, for each i below
  // kCount.
  template <int kCount, class Values>
  __device__ void store_each(const AttentionArgs& args, int first, int stride,
                             Values values) const {
    const auto scaled = [&](int i) {
      auto pack = values(i);
#pragma unroll
      for (float& each : pack.at) each *= factor;
      return pack;
    };
    if (is_partial) {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        store(static_cast<float*>(to) + first + i * stride, scaled(i));
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        store_rounded(args, static_cast<uint16_t*>(to) + first + i * stride, scaled(i));
    }
  }
};

}  // namespace kvslice
