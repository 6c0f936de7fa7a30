// The epilogue of a narrow item reduces over the warps that split its keys, and writes the output.
#pragma once

#include <algorithm>

#include "attention/narrow/memory.cuh"
#include "attention/output.cuh"

namespace kvslice {

// This describes how a warpgroup divides a work item. A warp has 16 rows, or 8 if `kHalves` is 1.
// Adjacent warps with the same rows split the keys between them. If a stage has too few keys for
// that, or a warp has too few registers, several warps take the same keys and split the value
// dimensions instead.
template <class F, int kHalves>
struct WarpLayout {
  static constexpr int kParts = F::kSize > kLongestWholeHead ? kGroupWarps
                                : kHalves == 1 ? std::max(kGroupWarps * kMmaKeys / kStageKeys<F>, 1)
                                               : 1;
  // Only on kvslice_int4 do warps with 8 rows serve an item with more.
  static constexpr bool kIsFixed = (kHalves == 1 && !F::kHasCenters) || kParts > 1;
  static constexpr int kMaxGroups = kGroupWarps / kParts;
  using Output = Accumulator[F::kSize / kParts / 8];

  int first_row, key_groups, key_group;

  __device__ explicit WarpLayout(int rows) {
    constexpr int kRows = 8 * kHalves;
    const int shift = rows <= kRows ? 2 : rows <= 2 * kRows ? 1 : 0;
    // The loops over keys depend on the warp. Unless the compiler knows that they cannot diverge,
    // it uses no uniform registers in them.
    const int warp = uniform(thread_index() / kWarp);
    first_row = kIsFixed ? 0 : (warp >> shift) * kRows;
    key_groups = kIsFixed ? kMaxGroups : 1 << shift, key_group = warp & (key_groups - 1);
  }

  __device__ static int part() { return kParts > 1 ? thread_index() / kWarp / kMaxGroups : 0; }
};

// A warp passes its accumulators to the others in this form, at most 128 dimensions at a time.
template <int kDimBlocks>
using WarpSums = float[kDimBlocks][kWarpRows][16];

// Reduces one row over `kGroups` warps and writes it. Each warp takes a part of the dimensions.
template <int kGroups, class Layout, int kDimBlocks, class Group>
__device__ inline void write_row(const AttentionArgs& args, Group group, const WorkItem& item,
                                 const Layout& layout, int row, const WarpSums<kDimBlocks>* sums,
                                 int first_dimension) {
  const int first_warp = thread_index() / kWarp - layout.key_group, column = kQuad * lane_column();
  SoftmaxState parts[kGroups], total;
  float factors[kGroups];
#pragma unroll
  for (int i = 0; i < kGroups; ++i) {
    parts[i] = group.memory().states[first_warp + i][row];
    total.row_max = fmaxf(total.row_max, parts[i].row_max);
  }
#pragma unroll
  for (int i = 0; i < kGroups; ++i) {
    factors[i] = power_of_two(parts[i].row_max - total.row_max);
    total.row_sum += parts[i].row_sum * factors[i];
  }
  Quad quads[kDimBlocks / kGroups] = {};
#pragma unroll
  for (int i = 0; i < kDimBlocks; ++i) {
    const int warp = first_warp + i % kGroups, dim_block = layout.key_group + i / kGroups * kGroups;
    const Quad part = load<kQuad>(sums[warp][dim_block][row] + column);
#pragma unroll
    for (int j = 0; j < kQuad; ++j) quads[i / kGroups].at[j] += part.at[j] * factors[i % kGroups];
  }
  if (!item.tokens) return;
  const bool leads = layout.key_group == 0 && column == 0;
  const Member member = group.memory().members[divide(layout.first_row + row, args.group).quotient];
  RowTarget(args, item, group.kv_head, layout.first_row + row, member, group.memory().value_scale,
            total, leads)
      .store_each<kDimBlocks / kGroups>(args, first_dimension + 16 * layout.key_group + column,
                                        16 * kGroups, [&](int i) { return quads[i]; });
}

// All threads of the warpgroup must call this. `scratch` is a stage buffer with no copy in flight.
// On a quantised cache, a pair of accumulators holds the even and the odd ones of 16 dimensions.
// Otherwise it holds the first 8 and the last 8.
template <int kHalves, class F, int N, class Group>
__device__ inline void write_results(const AttentionArgs& args, Group group, const WorkItem& item,
                                     const WarpLayout<F, kHalves>& layout, const Softmax& softmax,
                                     const Accumulator (&out)[N], char* scratch) {
  using Layout = WarpLayout<F, kHalves>;
  constexpr int kDimBlocks = N / 2 < 8 ? N / 2 : 8;
  static_assert(kGroupWarps * sizeof(WarpSums<kDimBlocks>) <= kStageBytes);
  WarpSums<kDimBlocks>* const sums = reinterpret_cast<WarpSums<kDimBlocks>*>(scratch);
  const int warp = thread_index() / kWarp, t = lane_column();
  const int rows = min(max(rows_of(args, item), 1) - layout.first_row, kWarpRows);
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const SoftmaxState state = softmax.row_state(half);
    if (t == 0) group.memory().states[warp][8 * half + lane_row()] = state;
  }

#pragma unroll
  for (int done = 0; done < N / 2; done += kDimBlocks) {
    group.sync();
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const int row = 8 * half + lane_row();
      if (row >= rows) break;
#pragma unroll
      for (int dim_block = 0; dim_block < kDimBlocks; ++dim_block) {
        const float* a = out[2 * (done + dim_block)].at + 2 * half;
        const float* b = out[2 * (done + dim_block) + 1].at + 2 * half;
        float* to = sums[warp][dim_block][row];
        if constexpr (F::kIsQuantized) {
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
      if constexpr (Layout::kIsFixed) {
        const int first = 16 * done + 8 * N * Layout::part();
        write_row<Layout::kMaxGroups>(args, group, item, layout, row, sums, first);
      } else if (layout.key_groups == 4) {
        write_row<4>(args, group, item, layout, row, sums, 16 * done);
      } else if (F::kHasWideItems || layout.key_groups == 2) {
        write_row<2>(args, group, item, layout, row, sums, 16 * done);
      } else {
        write_row<1>(args, group, item, layout, row, sums, 16 * done);
      }
      if (kHalves == 1) break;
    }
  }
}

}  // namespace kvslice
