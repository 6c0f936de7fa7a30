// The end of a work item of few rows: add up the warps that shared its keys, and write the result.
#pragma once

#include "attention/output.cuh"

namespace kvslice {

// How a thread block's warps divide a work item. A warp has 16 rows. With at most 32 rows, two or
// four adjacent warps have the same rows, and take the keys in turn.
struct WarpShare {
  int first_row, key_groups, key_group;

  __device__ explicit WarpShare(int rows) {
    const int shift = rows <= kWarpRows ? 2 : rows <= 2 * kWarpRows ? 1 : 0;
    const int warp = thread_index() / kWarp;
    first_row = (warp >> shift) * kWarpRows;
    key_groups = 1 << shift, key_group = warp & (key_groups - 1);
  }
};

// The sums of 128 or fewer dimensions that one warp hands to the others.
template <int kSteps>
using WarpSums = float[kSteps][kWarpRows][16];

// Adds up one row over `kGroups` warps. Each of them takes a part of the dimensions.
template <int kGroups, int kSteps>
__device__ inline void write_row(const AttentionArgs& args, const WorkItem& item,
                                 const WarpShare& share, int row, const WarpSums<kSteps>* sums,
                                 int first_dimension) {
  const int first_warp = thread_index() / kWarp - share.key_group, column = kQuad * lane_column();
  Weight parts[kGroups], total;
  float factors[kGroups];
#pragma unroll
  for (int i = 0; i < kGroups; ++i) {
    parts[i] = shared_memory().weights[first_warp + i][row];
    total.top = fmaxf(total.top, parts[i].top);
  }
#pragma unroll
  for (int i = 0; i < kGroups; ++i) {
    factors[i] = power_of_two(parts[i].top - total.top);
    total.sum += parts[i].sum * factors[i];
  }
  Quad quads[kSteps / kGroups] = {};
#pragma unroll
  for (int i = 0; i < kSteps; ++i) {
    const int warp = first_warp + i % kGroups, step = share.key_group + i / kGroups * kGroups;
    const Quad part = load<kQuad>(sums[warp][step][row] + column);
#pragma unroll
    for (int j = 0; j < kQuad; ++j) quads[i / kGroups].at[j] += part.at[j] * factors[i % kGroups];
  }
  if (!item.tokens) return;
  const bool leads = share.key_group == 0 && column == 0;
  RowTarget(args, item, share.first_row + row, total, leads)
      .store_each<kSteps / kGroups>(args, first_dimension + 16 * share.key_group + column,
                                    16 * kGroups, [&](int i) { return quads[i]; });
}

// All threads call this. `scratch` is a stage that no copy is on its way to. If `kInterleaved`, a
// pair of accumulators holds the even and the odd dimensions of 16; otherwise 8 and the next 8.
template <int kHalves, bool kInterleaved, int N>
__device__ inline void write_results(const AttentionArgs& args, const WorkItem& item,
                                     const WarpShare& share, const Softmax& softmax,
                                     const Accumulator (&out)[N], char* scratch) {
  constexpr int kSteps = N / 2 < 8 ? N / 2 : 8;
  static_assert(kAttentionWarps * sizeof(WarpSums<kSteps>) <= kStageBytes);
  WarpSums<kSteps>* const sums = reinterpret_cast<WarpSums<kSteps>*>(scratch);
  const int warp = thread_index() / kWarp, t = lane_column();
  const int rows = min(max(rows_of(args, item), 1) - share.first_row, kWarpRows);
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const Weight weight = softmax.row_weight(half);
    if (t == 0) shared_memory().weights[warp][8 * half + lane_row()] = weight;
  }

#pragma unroll
  for (int done = 0; done < N / 2; done += kSteps) {
    __syncthreads();
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const int row = 8 * half + lane_row();
      if (row >= rows) break;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const float* a = out[2 * (done + step)].at + 2 * half;
        const float* b = out[2 * (done + step) + 1].at + 2 * half;
        float* to = sums[warp][step][row];
        if constexpr (kInterleaved) {
          store(to + 4 * t, Quad{{a[0], b[0], a[1], b[1]}});
        } else {
          store(to + 2 * t, Pack<float, 2>{{a[0], a[1]}});
          store(to + 2 * t + 8, Pack<float, 2>{{b[0], b[1]}});
        }
      }
    }
    __syncthreads();

#pragma unroll 1
    for (int row = lane_row(); row < rows; row += 8) {
      if (kHalves == 1 || share.key_groups == 4) {
        write_row<4>(args, item, share, row, sums, 16 * done);
      } else if (kHasWgmma || share.key_groups == 2) {
        write_row<2>(args, item, share, row, sums, 16 * done);
      } else {
        write_row<1>(args, item, share, row, sums, 16 * done);
      }
      if (kHalves == 1) break;
    }
  }
}

}  // namespace kvslice
