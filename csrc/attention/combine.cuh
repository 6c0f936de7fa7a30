// Adds up each token's partial results in float32, in a fixed order, and rounds once.
#pragma once

#include "attention/output.cuh"

namespace kvslice {

constexpr int kCombineThreads = 128;
constexpr int kFewPartials = 3, kManyPartials = 9;  // That a thread loads at once.

// Four adjacent elements of a result over some keys, before the division by the sum of weights.
struct PartialResult {
  Weight weight;
  Quad values = {};

  __device__ void rebase(float top) {
    const float kept = power_of_two(weight.top - top);
    weight = {top, weight.sum * kept};
#pragma unroll
    for (float& each : values.at) each *= kept;
  }

  // Adds `part(i)` for each i below N, or below `count` if that is less. All loads come first.
  template <int N, class Part>
  __device__ void add(int count, Part part) {
    PartialResult parts[N];
    float top = weight.top;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < count) parts[i] = part(i);
    }
#pragma unroll
    for (const PartialResult& each : parts) top = fmaxf(top, each.weight.top);
    rebase(top);
#pragma unroll
    for (const PartialResult& each : parts) {
      const float kept = power_of_two(each.weight.top - top);
      weight.sum += each.weight.sum * kept;
#pragma unroll
      for (int i = 0; i < kQuad; ++i) values.at[i] += each.values.at[i] * kept;
    }
  }

  // Gives each lane the total of all lanes that lie a multiple of `stride` from it.
  __device__ void add_across(int stride) {
    float top = weight.top;
#pragma unroll 1
    for (int step = stride; step < kWarp; step *= 2) {
      top = fmaxf(top, __shfl_xor_sync(kAllLanes, top, step));
    }
    rebase(top);
#pragma unroll 1
    for (int step = stride; step < kWarp; step *= 2) {
      weight.sum += __shfl_xor_sync(kAllLanes, weight.sum, step);
#pragma unroll
      for (float& each : values.at) each += __shfl_xor_sync(kAllLanes, each, step);
    }
  }
};

// 2^shift lanes share the partial results of each quad. They are enough that each lane loads its
// part at once, and more while all thread blocks still fit beside those of the attention kernel.
__host__ __device__ inline int ways_shift(int64_t quads, int partials, int most_threads) {
  constexpr int kFewThreads = 16384;
  int shift = 0;
  for (; 2 << shift <= kWarp && 2 * quads << shift <= most_threads; ++shift) {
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
  const int shift = ways_shift(int64_t{header.combinations} * quads, header.most_partials, threads);

  const int lane = threadIdx.x % kWarp, ways = 1 << shift, task_quads = kWarp >> shift;
  const uint32_t token_tasks = (quads + task_quads - 1) >> (5 - shift);
  const uint32_t first_task = (blockIdx.x * kCombineThreads + threadIdx.x) / kWarp;
  const uint32_t tasks = header.combinations * token_tasks;
  // The kernel must not end before the previous one, even if it has nothing to do.
  if (blockIdx.x == 0 && first_task >= tasks) pdl_wait();

  const auto job_of = [&](uint32_t task) {
    return task < tasks ? args.plan.combinations[task / token_tasks] : Combination{};
  };
  Combination next = job_of(first_task);
#pragma unroll 1
  for (uint32_t task = first_task; task < tasks; task += threads / kWarp) {
    const Combination job = next;
    next = job_of(task + threads / kWarp);
    const int quad = task % token_tasks * task_quads + (lane & (task_quads - 1)),
              way = lane >> (5 - shift);
    const int head = quad * kQuad >> size_shift, dimension = quad * kQuad - (head << size_shift);
    const int count = quad < quads ? job.count : 0;
    const Weight* weights = partial_weight(args, job.partial, head);
    const float* values = partial_values(args, job.partial, head) + dimension;
    uint16_t* out = address<uint16_t>(args.out, job.token, head, dimension);
    if (task == first_task) pdl_wait();

    PartialResult total;
    const auto part = [&](int i) {
      const int partial = way + i * ways;
      return PartialResult{weights[partial * args.shape.query_heads],
                           load<kQuad>(values + partial * quads * kQuad)};
    };
    const int own_count = (count - way + ways - 1) >> shift;
    if (job.count <= kFewPartials * ways) {
      total.add<kFewPartials>(own_count, part);
    } else {
#pragma unroll 1
      for (int done = 0; done < own_count; done += kManyPartials) {
        total.add<kManyPartials>(own_count - done, [&](int i) { return part(done + i); });
      }
    }
    total.add_across(task_quads);
    if (way > 0 || quad >= quads) continue;
    const float factor = normalizer(args, total.weight, job.token, head, dimension == 0);
#pragma unroll
    for (float& each : total.values.at) each *= factor;
    store_rounded(args, out, total.values);
  }
}

}  // namespace kvslice
