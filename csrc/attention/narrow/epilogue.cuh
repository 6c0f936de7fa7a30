// The end of a narrow item: add up the warps that shared its keys, and write the result.
#pragma once

#include <algorithm>

#include "attention/narrow/memory.cuh"
#include "attention/output.cuh"

namespace kvslice {

// How a warpgroup divides a work item. A warp has 16 rows, or 8 if `kHalves` is 1. Adjacent warps
// that have the same rows take the keys in turn. Where a stage has too few keys for that, or a
// warp too few registers, several have the same keys, and each takes a part of every value.
template <class F, int kHalves>
struct WarpShare {
  static constexpr int kParts = F::kSize > kLongestWholeHead ? kGroupWarps
                                : kHalves == 1 ? std::max(kGroupWarps * kMmaKeys / kStageKeys<F>, 1)
                                               : 1;
  static constexpr bool kIsFixed = kHalves == 1 || kParts > 1;
  static constexpr int kMostGroups = kGroupWarps / kParts;
  using Sums = Accumulator[F::kSize / kParts / 8];

  int first_row, key_groups, key_group;

  __device__ explicit WarpShare(int rows) {
    const int shift = rows <= kWarpRows ? 2 : rows <= 2 * kWarpRows ? 1 : 0;
    const int warp = thread_index() / kWarp;
    first_row = kIsFixed ? 0 : (warp >> shift) * kWarpRows;
    key_groups = kIsFixed ? kMostGroups : 1 << shift, key_group = warp & (key_groups - 1);
  }

  __device__ static int part() { return kParts > 1 ? thread_index() / kWarp / kMostGroups : 0; }
};

// The sums of 128 or fewer dimensions that one warp hands to the others.
template <int kSteps>
using WarpSums = float[kSteps][kWarpRows][16];

// Adds up one row over `kGroups` warps. Each of them takes a part of the dimensions.
template <int kGroups, class Share, int kSteps>
__device__ inline void write_row(const AttentionArgs& args, Warpgroup group, const WorkItem& item,
                                 const Share& share, int row, const WarpSums<kSteps>* sums,
                                 int first_dimension) {
  const int first_warp = thread_index() / kWarp - share.key_group, column = kQuad * lane_column();
  Weight parts[kGroups], total;
  float factors[kGroups];
#pragma unroll
  for (int i = 0; i < kGroups; ++i) {
    parts[i] = group.memory().weights[first_warp + i][row];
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
  const Member member = group.memory().members[divide(share.first_row + row, args.group).quotient];
  RowTarget(args, item, group.kv_head, share.first_row + row, member, group.memory().value_scale,
            total, leads)
      .store_each<kSteps / kGroups>(args, first_dimension + 16 * share.key_group + column,
                                    16 * kGroups, [&](int i) { return quads[i]; });
}

// All threads call this. `scratch` is a stage that no copy is on its way to. On a cache of bytes,
// a pair of accumulators holds the even and the odd dimensions of 16; otherwise 8 and the next 8.
template <int kHalves, class F, int N>
__device__ inline void write_results(const AttentionArgs& args, Warpgroup group,
                                     const WorkItem& item, const WarpShare<F, kHalves>& share,
                                     const Softmax& softmax, const Accumulator (&out)[N],
                                     char* scratch) {
  using Share = WarpShare<F, kHalves>;
  constexpr int kSteps = N / 2 < 8 ? N / 2 : 8;
  static_assert(kGroupWarps * sizeof(WarpSums<kSteps>) <= kStageBytes);
  WarpSums<kSteps>* const sums = reinterpret_cast<WarpSums<kSteps>*>(scratch);
  const int warp = thread_index() / kWarp, t = lane_column();
  const int rows = min(max(rows_of(args, item), 1) - share.first_row, kWarpRows);
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const Weight weight = softmax.row_weight(half);
    if (t == 0) group.memory().weights[warp][8 * half + lane_row()] = weight;
  }

#pragma unroll
  for (int done = 0; done < N / 2; done += kSteps) {
    group.sync();
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const int row = 8 * half + lane_row();
      if (row >= rows) break;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const float* a = out[2 * (done + step)].at + 2 * half;
        const float* b = out[2 * (done + step) + 1].at + 2 * half;
        float* to = sums[warp][step][row];
        if constexpr (F::kIsWidened) {
          store(to + 4 * t, Quad{{a[0], b[0], a[1], b[1]}});
        } else {
          store(to + 2 * t, Pack<float, 2>{{a[0], a[1]}});
          store(to + 2 * t + 8, Pack<float, 2>{{b[0], b[1]}});
        }
      }
    }
    group.sync();

#pragma unroll 1
    for (int row = lane_row(); row < rows; row += 8) {
      if constexpr (Share::kIsFixed) {
        const int first = 16 * done + 8 * N * Share::part();
        write_row<Share::kMostGroups>(args, group, item, share, row, sums, first);
      } else if (share.key_groups == 4) {
        write_row<4>(args, group, item, share, row, sums, 16 * done);
      } else if (kHasWgmma || share.key_groups == 2) {
        write_row<2>(args, group, item, share, row, sums, 16 * done);
      } else {
        write_row<1>(args, group, item, share, row, sums, 16 * done);
      }
      if (kHalves == 1) break;
    }
  }
}

}  // namespace kvslice
