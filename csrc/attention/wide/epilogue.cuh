// The epilogue of a wide item joins the consumers' results, if they split the keys, and writes
// them.
#pragma once

#include "attention/output.cuh"
#include "attention/wide/mainloop.cuh"

namespace kvslice {

// This is a lane's part of one row of the accumulators. Element 2i + j is dimension 8i + 2t + j.
template <int kSize>
using WideRow = Pack<float, kSize / 4>;

// `F` describes the cache whose values the accumulators have summed.
template <class F>
__device__ inline WideRow<F::kSize> row_of(const WideOutput<F::kSize>& out, int half) {
  WideRow<F::kSize> row;
#pragma unroll
  for (int i = 0; i < F::kSize / 4; ++i)
    row.at[i] = out[VectorOrder<F, kValueRing>::place(i / 2)].at[2 * half + i % 2];
  return row;
}

// Applies the inverse of a compact format's rotation. `factor` must include `kInverseRoot`.
template <int kSize>
__device__ inline void rotate_back(WideRow<kSize>& row, float factor) {
  hadamard<4>(row);
  const int t = lane_column();
#pragma unroll
  for (int i = 0; i < kSize / 4; ++i) {
    const uint32_t signs = signs_from<0, kSize>(i / 8 * 32) >> 2 * t;
    row.at[i] *= signs >> (i / 2 % 4 * 8 + i % 2) & 1 ? -factor : factor;
  }
}

// Consumer 0 adds up the rows g of both consumers, and consumer 1 their rows g + 8. Either leaves
// its sums in half 0. A warp receives the other's part in its own rows of the query tile, which
// have exactly that size.
template <class R>
__device__ inline void join_consumers(int consumer, WideOutput<R::kSize>& out,
                                      SoftmaxState (&states)[2]) {
  const auto mailbox = [thread = thread_index()](int owner, int quad) {
    const uint32_t warp = thread / kWarp, lane = thread % kWarp;
    return reinterpret_cast<float*>(R::queries(owner) + quad / 4 * R::QueryTile::kPanelBytes +
                                    ((4 * warp + quad % 4) * kWarp + lane) * sizeof(Quad));
  };
  SoftmaxState own = states[0], given_state = states[1];
  if (consumer) own = states[1], given_state = states[0];
  store(mailbox(consumer, 0), Pack<float, 2>{{given_state.row_max, given_state.row_sum}});
  sync_at(kPairBarrier, 2 * kWarpgroup);
  const auto other = bit_cast<SoftmaxState>(load<2>(mailbox(1 - consumer, 0)));
  const float row_max = fmaxf(own.row_max, other.row_max);
  const float own_factor = power_of_two(own.row_max - row_max),
              other_factor = power_of_two(other.row_max - row_max);
  states[0] = {row_max, own.row_sum * own_factor + other.row_sum * other_factor};
#pragma unroll
  for (int i = 0; i < R::kSize / 16; ++i) {
    Quad given;
#pragma unroll
    for (int j = 0; j < kQuad; ++j) {
      float* const sums = out[2 * i + j / 2].at + j % 2;
      given.at[j] = consumer ? sums[0] : sums[2];
      sums[0] = (consumer ? sums[2] : sums[0]) * own_factor;
    }
    store(mailbox(1 - consumer, i), given);
  }
  sync_at(kPairBarrier, 2 * kWarpgroup);
#pragma unroll
  for (int i = 0; i < R::kSize / 16; ++i) {
    const Quad received = load<kQuad>(mailbox(consumer, i));
#pragma unroll
    for (int j = 0; j < kQuad; ++j) out[2 * i + j / 2].at[j % 2] += received.at[j] * other_factor;
  }
  __syncwarp();
}

template <class R, class F>
__device__ inline void write_results(const Consumer& consumer, const Softmax& softmax,
                                     WideOutput<R::kSize>& out) {
  const AttentionArgs& args = consumer.args;
  const WorkItem& item = consumer.item();
  const int first =
      consumer.first_row() + lane_row() + 8 * (consumer.splits_keys & consumer.number);
  const auto member_of = [&](int row) {
    const int token = min(divide(row, args.group).quotient, item.tokens - 1);
    return args.plan.members[item.first_member + token];
  };
  const Member members[] = {member_of(first), member_of(first + 8)};
  const float value_scale = scale_of(args.value_scale, consumer.kv_head);
  SoftmaxState states[] = {softmax.row_state(0), softmax.row_state(1)};
  if (consumer.splits_keys) join_consumers<R>(consumer.number, out, states);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (half && consumer.splits_keys) break;
    WideRow<R::kSize> row = row_of<F>(out, half);
    if constexpr (F::kIsRotated) rotate_back<R::kSize>(row, kInverseRoot<R::kSize> / kCodeUnit);
    if (first + 8 * half >= rows_of(args, item)) continue;
    RowTarget(args, item, consumer.kv_head, first + 8 * half, members[half], value_scale,
              states[half], lane_column() == 0)
        .store_each<R::kSize / 8>(args, 2 * lane_column(), 8, [&](int i) {
          return Pack<float, 2>{{row.at[2 * i], row.at[2 * i + 1]}};
        });
  }
}

}  // namespace kvslice
