// A consumer is one of the two warpgroups that compute wide items. It takes 64 of an item's rows.
//
// As in FlashAttention 3, ping-pong barriers make the consumers alternate in issuing their wgmmas,
// so the tensor cores work for one while the other computes its softmax. An item of at most 64 rows
// is solo: the consumer that is next runs it alone, and releases the other only at its end.
// Meanwhile, the other finishes its previous item and loads the queries of its next.
#pragma once

#include "attention/output.cuh"
#include "attention/queries.cuh"
#include "attention/wide/ring.cuh"
#include "ptx/wgmma.cuh"

namespace kvslice {

template <class F>
class Consumer {
 public:
  __device__ Consumer(const AttentionArgs& args, Warpgroup group, const WorkItem& first)
      : args_(args), consumer_(group.number), kv_head_(group.kv_head), items_(group, first) {}

  __device__ void run() {
    int leader = 0;
    if (consumer_ != leader) ping_pong_arrive();
#pragma unroll 1
    do {
      const Stages<R::kKeys> stages(item());
      is_solo_ = rows_of(args_, item()) <= kGroupRows;
      if (!is_solo_ || leader == consumer_) attend(stages);
      first_stage_ += stages.count, leader ^= is_solo_;
    } while (items_.advance(args_.plan));
    if (leader == consumer_) ping_pong_sync();
  }

 private:
  using R = Ring<F>;
  using Scores = Accumulator[R::kKeys / 8];
  using Weights = Fragment[R::kKeys / kMmaKeys];
  using Output = Accumulator[F::kSize / 8];

  __device__ const WorkItem& item() const { return items_.current(); }
  __device__ int first_row() const {
    return (is_solo_ ? 0 : consumer_ * kGroupRows) + thread_index() / kWarp * kWarpRows;
  }

  __device__ void ping_pong_sync() const { sync_at(kPingPongBarrier + consumer_, 2 * kWarpgroup); }
  __device__ void ping_pong_arrive() const {
    arrive_at(kPingPongBarrier + 1 - consumer_, 2 * kWarpgroup);
  }

  // Waits for a stage's full barrier. Do not call this before the item's first `ping_pong_sync`,
  // because until then the ring may be more than one phase behind. The caller must run
  // `fence_for_wgmma`, because that fence would cost more in the producer.
  __device__ Operand await_stage(bool is_value, int stage) const {
    const uint32_t number = first_stage_ + stage;
    R::full(is_value, number).await(R::phase(number));
    return Operand::at(shared_address(R::stage(is_value, number)), R::Stage::kPanelBytes);
  }

  __device__ void release_stage(bool is_value, int stage) const {
    if (threadIdx.x % kWarp == 0) R::empty(is_value, first_stage_ + stage).arrive(1 + is_solo_);
  }

  // Each stage's softmax overlaps with the previous stage's PV product.
  __device__ void attend(const Stages<R::kKeys>& stages) const {
    Softmax softmax = load_queries();
    Scores scores;
    Weights weights;
    Output out = {};

    ping_pong_sync();
    const Operand first_keys = await_stage(kKeyRing, 0);
    fence_for_wgmma();
    start_scores(scores, first_keys);
    if (!is_solo_) ping_pong_arrive();
    await_wgmma<0>();
    run_softmax(softmax, scores, 0, stages.key(0), [](const auto&) {});
    round_weights(weights, scores);
#pragma unroll 1
    for (int stage = 1; stage < stages.count; ++stage) {
      const Operand keys = await_stage(kKeyRing, stage),
                    values = await_stage(kValueRing, stage - 1);
      fence_for_wgmma();
      if (!is_solo_) ping_pong_sync();
      start_scores(scores, keys);
      start_values(out, weights, values);
      if (!is_solo_) ping_pong_arrive();
      await_wgmma<1>();
      Pack<float, 2> correction;
      bool rescales = false;
      run_softmax(softmax, scores, stage, stages.key(stage),
                  [&](const auto& factors) { correction = factors, rescales = true; });
      fence_registers(scores);
      await_wgmma<0>();
      fence_registers(out), fence_registers(weights);
      release_stage(kValueRing, stage - 1);
      if (rescales) scale_rows(out, correction);
      round_weights(weights, scores);
    }
    const Operand last_values = await_stage(kValueRing, stages.count - 1);
    fence_for_wgmma();
    if (!is_solo_) ping_pong_sync();
    start_values(out, weights, last_values);
    ping_pong_arrive();
    const Member members[] = {member_of(0), member_of(1)};
    const float value_scale = scale_of(args_.value_scale, kv_head_);
    await_wgmma<0>();
    fence_registers(out), fence_registers(weights);
    release_stage(kValueRing, stages.count - 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float row_scale = F::kIsCompact ? softmax.row_scales.of_row.at[half] : 1;
      write_row(softmax.row_state(half), out, half, members[half], value_scale * row_scale);
    }
  }

  __device__ Softmax load_queries() const {
    const RowPointers<F> pointers(args_, item(), kv_head_, first_row());
    pdl_wait();
    Queries<F> queries(args_, pointers);
    const float scale = scale_of(args_.query_scale, kv_head_) * scale_of(args_.key_scale, kv_head_);
    Softmax softmax(args_, item(), args_.scale * scale);
    queries.convert(args_, softmax.scales);
    const int row = thread_index() / kWarp * kWarpRows + lane_row();
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const uint32_t byte = RowPointers<F>::dimension(0, second) * sizeof(uint16_t);
      const uint32_t first = R::QueryTile::offset(row, byte / kVectorBytes) + byte % kVectorBytes;
#pragma unroll
      for (int i = 0; i < 2 * Queries<F>::kDimBlocks; ++i) {
        const int dim_block = i / 2, half = i % 2;
        char* to = R::queries(consumer_) + R::QueryTile::right_of(first, 2 * dim_block);
        *reinterpret_cast<uint32_t*>(to + 8 * half * kLineBytes) =
            queries.fragments[dim_block].at[2 * second + half];
      }
    }
    fence_for_wgmma();
    return softmax;
  }

  __device__ void start_scores(Scores& scores, Operand keys) const {
    using Half = typename F::Half;
    constexpr int kColumnBytes = 16 * sizeof(Half), kPanelBlocks = kLineBytes / kColumnBytes;
    constexpr int kQueryPanel = R::QueryTile::kPanelBytes, kKeyPanel = R::Stage::kPanelBytes;
    const Operand queries = Operand::at(shared_address(R::queries(consumer_)), kQueryPanel);
    begin_wgmma();
    wgmma_transposed<Half, false>(scores, queries, keys);
#pragma unroll
    for (int dim_block = 1; dim_block < F::kSize / 16; ++dim_block) {
      const int panel = dim_block / kPanelBlocks, column = dim_block % kPanelBlocks * kColumnBytes;
      wgmma_transposed<Half, true>(scores, queries + (panel * kQueryPanel + column),
                                   keys + (panel * kKeyPanel + column));
    }
    commit_wgmma();
  }

  template <class Rescale>
  __device__ void run_softmax(Softmax& softmax, Scores& scores, int stage, int key,
                              Rescale rescale) const {
    fence_registers(scores);
    release_stage(kKeyRing, stage);
    const float* const kv_scales = R::kv_scales(first_stage_ + stage);
    softmax.update<F>(scores, kv_scales, args_, item(), first_row(), key, rescale);
  }

  __device__ static void round_weights(Weights& weights, const Scores& scores) {
#pragma unroll
    for (int i = 0; i < R::kKeys / kMmaKeys; ++i) {
      weights[i] = rounded<typename F::Half>(scores + 2 * i);
    }
  }

  __device__ static void start_values(Output& out, Weights& weights, Operand values) {
    constexpr int kPanels = F::kSize > 64 ? 2 : 1, kParts = F::kSize / 64 / kPanels;
    fence_registers(out), fence_registers(weights);
    begin_wgmma();
#pragma unroll
    for (int i = 0; i < R::kKeys / kMmaKeys * kParts; ++i) {
      const int key_block = i / kParts, panel = i % kParts * kPanels;
      wgmma<typename F::Half, 8 * kPanels>(
          out + 8 * panel, weights[key_block],
          values + (panel * R::Stage::kPanelBytes + key_block * kMmaKeys * kLineBytes));
    }
    commit_wgmma();
  }

  __device__ int row_of(int half) const { return first_row() + 8 * half + lane_row(); }

  __device__ Member member_of(int half) const {
    const int token = min(divide(row_of(half), args_.group).quotient, item().tokens - 1);
    return args_.plan.members[item().first_member + token];
  }

  __device__ void write_row(const SoftmaxState& state, const Output& out, int half, Member member,
                            float value_scale) const {
    if (row_of(half) >= rows_of(args_, item())) return;
    RowTarget(args_, item(), kv_head_, row_of(half), member, value_scale, state, lane_column() == 0)
        .store_each<F::kSize / 8>(args_, 2 * lane_column(), 8, [&](int i) {
          return Pack<float, 2>{{out[i].at[2 * half], out[i].at[2 * half + 1]}};
        });
  }

  const AttentionArgs& args_;
  const int consumer_, kv_head_;
  PairItems<F> items_;
  int first_stage_ = 0;  // This is the current item's first stage, counted over all items.
  bool is_solo_;
};

}  // namespace kvslice
