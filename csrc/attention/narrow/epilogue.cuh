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

// A warp passes its accumulators to the others in this form. Odd blocks of 16 dimensions have their
// rows swapped in pairs, which avoids bank conflicts.
template <int kDimBlocks, int kRows>
struct WarpSums {
  float sums[kDimBlocks][kRows][16];

  __device__ float* at(int dim_block, int row) {
    return sums[dim_block][row % kRows ^ dim_block % 2];
  }
};

// Reduces 8 rows over `kGroups` warps and writes them. Each warp takes a part of the rows.
template <int kGroups, class F, int kHalves, int kDimBlocks, int kRows, class Group>
__device__ inline void write_rows(const AttentionArgs& args, Group group, const WorkItem& item,
                                  const WarpLayout<F, kHalves>& layout, int first_row, int rows,
                                  WarpSums<kDimBlocks, kRows>* sums) {
  constexpr int kQuads = kDimBlocks / kGroups;
  first_row += layout.key_group * (8 / kGroups);
  if (first_row >= rows) return;
  const int row = first_row + lane_row() / kGroups, first_block = lane_row() % kGroups;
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
  Pack<float, kQuads * kQuad> values = {};
#pragma unroll
  for (int i = 0; i < kDimBlocks; ++i) {
    const int warp = first_warp + i % kGroups, dim_block = first_block + i / kGroups * kGroups;
    const Quad part = load<kQuad>(sums[warp].at(dim_block, row) + column);
#pragma unroll
    for (int j = 0; j < kQuad; ++j)
      values.at[i / kGroups * kQuad + j] += part.at[j] * factors[i % kGroups];
  }
  const int first = 16 * (kDimBlocks * layout.part() + first_block) + column;
  float value_scale = group.memory().value_scale;
  if constexpr (F::kIsRotated) {
    // A long head has no registers to hold the lanes' signs through the mainloop.
    constexpr bool kIsLong = F::kIsCompact && F::kSize == kLongestWholeHead;
    hadamard<4 * kGroups>(values, kIsLong ? unhoisted_thread() : threadIdx.x);
#pragma unroll
    for (int i = 0; i < kQuads; ++i)
      flip_signs<kQuad>(values.at + kQuad * i, signs_from<0, F::kSize>(16 * kGroups * i | first));
    value_scale *= kInverseRoot<F::kSize> / kCodeUnit;
  }
  if (row >= rows || !item.tokens) return;
  const Member member = group.memory().members[divide(layout.first_row + row, args.group).quotient];
  RowTarget(args, item, group.kv_head, layout.first_row + row, member, value_scale, total, !first)
      .store_each<kQuads>(args, first, 16 * kGroups, [&](int i) {
        const float* quad = values.at + kQuad * i;
        return Quad{{quad[0], quad[1], quad[2], quad[3]}};
      });
}

// All threads of the warpgroup must call this. `scratch` is a stage buffer with no copy in flight.
// On a quantised cache, a pair of accumulators holds the even and the odd ones of 16 dimensions.
// Otherwise it holds the first 8 and the last 8.
template <int kHalves, class F, int N, class Group>
__device__ inline void write_results(const AttentionArgs& args, Group group, const WorkItem& item,
                                     const WarpLayout<F, kHalves>& layout, const Softmax& softmax,
                                     const Accumulator (&out)[N], char* scratch) {
  using Layout = WarpLayout<F, kHalves>;
  constexpr int kDimBlocks = N / 2, kHalvesAtOnce = kDimBlocks <= 8 ? kHalves : 1;
  using Sums = WarpSums<kDimBlocks, 8 * kHalvesAtOnce>;
  static_assert(kGroupWarps * sizeof(Sums) <= kStageBytes);
  Sums* const sums = reinterpret_cast<Sums*>(scratch);
  const int warp = thread_index() / kWarp, t = lane_column();
  const int rows = min(max(rows_of(args, item), 1) - layout.first_row, kWarpRows);
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const SoftmaxState state = softmax.row_state(half);
    if (t == 0) group.memory().states[warp][8 * half + lane_row()] = state;
  }

#pragma unroll
  for (int done = 0; done < kHalves; done += kHalvesAtOnce) {
    group.sync();
#pragma unroll
    for (int half = done; half < done + kHalvesAtOnce; ++half) {
      const int row = 8 * half + lane_row();
      if (row >= rows) break;
#pragma unroll
      for (int dim_block = 0; dim_block < kDimBlocks; ++dim_block) {
        const float* a = out[2 * dim_block].at + 2 * half;
        const float* b = out[2 * dim_block + 1].at + 2 * half;
        float* to = sums[warp].at(dim_block, row);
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
    for (int row = 8 * done; row < 8 * (done + kHalvesAtOnce); row += 8) {
      if constexpr (Layout::kIsFixed) {
        write_rows<Layout::kMaxGroups>(args, group, item, layout, row, rows, sums);
      } else if (layout.key_groups == 4) {
        write_rows<4>(args, group, item, layout, row, rows, sums);
      } else if (!F::kHasFourRowGroups || layout.key_groups == 2) {
        write_rows<2>(args, group, item, layout, row, rows, sums);
      } else {
        write_rows<1>(args, group, item, layout, row, rows, sums);
      }
    }
  }
}

}  // namespace kvslice
