// The combine kernel adds up each token's split-KV partial results in float32, in a fixed order,
// and rounds once.
#pragma once

#include "attention/output.cuh"

namespace kvslice {

constexpr int kCombineThreads = 128;
constexpr int kFewPartials = 3, kManyPartials = 9;  // A thread loads this many partials at once.

// This holds a quad of the output over some keys, before the division by the row sum.
struct PartialResult {
  SoftmaxState state;
  Quad values = {};

  __device__ void rescale_to(float row_max) {
    const float correction = power_of_two(state.row_max - row_max);
    state = {row_max, state.row_sum * correction};
#pragma unroll
    for (float& each : values.at) each *= correction;
  }

  // Adds `part(i)` for each i below both N and `count`. All loads are issued before the arithmetic.
  template <int N, class Part>
  __device__ void add(int count, Part part) {
    PartialResult parts[N];
    float row_max = state.row_max;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < count) parts[i] = part(i);
    }
#pragma unroll
    for (const PartialResult& each : parts) row_max = fmaxf(row_max, each.state.row_max);
    rescale_to(row_max);
#pragma unroll
    for (const PartialResult& each : parts) {
      const float correction = power_of_two(each.state.row_max - row_max);
      state.row_sum += each.state.row_sum * correction;
#pragma unroll
      for (int i = 0; i < kQuad; ++i) values.at[i] += each.values.at[i] * correction;
    }
  }

  // Reduces over the lanes that are a multiple of `stride` apart. Each of them gets the total.
  __device__ void add_across(int stride) {
    float row_max = state.row_max;
#pragma unroll 1
    for (int delta = stride; delta < kWarp; delta *= 2) {
      row_max = fmaxf(row_max, __shfl_xor_sync(kAllLanes, row_max, delta));
    }
    rescale_to(row_max);
#pragma unroll 1
    for (int delta = stride; delta < kWarp; delta *= 2) {
      state.row_sum += __shfl_xor_sync(kAllLanes, state.row_sum, delta);
#pragma unroll
      for (float& each : values.at) each += __shfl_xor_sync(kAllLanes, each, delta);
    }
  }
};

// Adds up every 2^shift-th partial result of a token, starting with the one at index `way`.
__device__ inline PartialResult sum_partials(const AttentionArgs& args,
                                             const Combination& combination, int head,
                                             int dimension, int way, int shift) {
  const SoftmaxState* states = partial_state(args, combination.partial, head);
  const float* values = partial_values(args, combination.partial, head) + dimension;
  const auto part = [&](int i) {
    const int rows = (way + (i << shift)) * args.shape.query_heads;
    return PartialResult{states[rows], load<kQuad>(values + rows * args.shape.head_size)};
  };
  PartialResult total;
  const int own_count = (combination.count - way + (1 << shift) - 1) >> shift;
  if (combination.count <= kFewPartials << shift) {
    total.add<kFewPartials>(own_count, part);
  } else {
#pragma unroll 1
    for (int done = 0; done < own_count; done += kManyPartials) {
      total.add<kManyPartials>(own_count - done, [&](int i) { return part(done + i); });
    }
  }
  return total;
}

// Returns the base-2 logarithm of how many lanes share the partial results of one quad. There are
// enough lanes for each to load its part at once, as long as the grid stays small enough to be
// resident beside the attention kernel.
__host__ __device__ inline int ways_shift(int64_t quads, int partials, int max_threads) {
  constexpr int kFewThreads = 16384;
  int shift = 0;
  for (; 2 << shift <= kWarp && 2 * quads << shift <= max_threads; ++shift) {
    const int wanted = 2 * quads << shift <= kFewThreads ? kFewPartials : kManyPartials;
    if (wanted << shift >= partials) break;
  }
  return shift;
}

// A warp's task is up to 32 quads of one token. Where few tokens have many partial results each,
// it takes fewer quads, and several lanes share each.
__global__ void __launch_bounds__(kCombineThreads)
    combine_partials(const __grid_constant__ AttentionArgs args) {
  pdl_launch_dependents();
  const PlanHeader header = *args.plan.header;
  const int quads = args.shape.query_heads * args.shape.head_size / kQuad;
  const int size_shift = __popc(args.shape.head_size - 1);
  const int threads = gridDim.x * kCombineThreads;
  const int shift =
      ways_shift(int64_t{header.combinations} * quads, header.longest_combination, threads);

  const int lane = threadIdx.x % kWarp, task_quads = kWarp >> shift;
  const uint32_t token_tasks = (quads + task_quads - 1) >> (5 - shift);
  const uint32_t first_task = (blockIdx.x * kCombineThreads + threadIdx.x) / kWarp;
  const uint32_t tasks = header.combinations * token_tasks;
  // The kernel must not end before the previous one, even if it has nothing to do.
  if (blockIdx.x == 0 && first_task >= tasks) pdl_wait();

  const auto combination_of = [&](uint32_t task) {
    return task < tasks ? args.plan.combinations[task / token_tasks] : Combination{};
  };
  Combination next = combination_of(first_task);
#pragma unroll 1
  for (uint32_t task = first_task; task < tasks; task += threads / kWarp) {
    Combination combination = next;
    next = combination_of(task + threads / kWarp);
    const int quad = task % token_tasks * task_quads + (lane & (task_quads - 1)),
              way = lane >> (5 - shift);
    const int head = quad * kQuad >> size_shift, dimension = quad * kQuad - (head << size_shift);
    if (quad >= quads) combination.count = 0;
    uint16_t* out = address<uint16_t>(args.out, combination.token, head, dimension);
    if (task == first_task) pdl_wait();

    auto total = sum_partials(args, combination, head, dimension, way, shift);
    total.add_across(task_quads);
    if (way > 0 || quad >= quads) continue;
    const float factor = normalizer(args, total.state, combination.token, head, dimension == 0);
#pragma unroll
    for (float& each : total.values.at) each *= factor;
    store_rounded(args, out, total.values);
  }
}

}  // namespace kvslice
