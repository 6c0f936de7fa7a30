// This is the mainloop of a consumer, one of the two warpgroups that compute wide items.
//
// In an item of over 64 rows, each consumer takes 64 of them. As in FlashAttention 3, ping-pong
// barriers make the consumers alternate in issuing their wgmmas, so the tensor cores work for one
// while the other computes its softmax. In a smaller item, both take all rows, and alternate
// stages.
#pragma once

#include "attention/wide/ring.cuh"
#include "ptx/wgmma.cuh"

namespace kvslice {

// This is a consumer's part in its current work item.
struct Consumer {
  const AttentionArgs& args;
  const int number, kv_head;
  PairItems items;
  bool splits_keys = false;
  // These count the buffers that the earlier stages have taken in each ring.
  uint32_t key_buffers = 0, value_buffers = 0;

  __device__ const WorkItem& item() const { return items.current(); }
  __device__ int first_row() const {
    return (splits_keys ? 0 : number * kGroupRows) + thread_index() / kWarp * kWarpRows;
  }
  // The consumer takes one stage in this many. It also releases a stage for as many consumers.
  __device__ int stride() const { return 1 + splits_keys; }

  __device__ void await_turn() const {
    if (!splits_keys) sync_at(kPingPongBarrier + number, 2 * kWarpgroup);
  }
  __device__ void end_turn() const {
    if (!splits_keys) arrive_at(kPingPongBarrier + 1 - number, 2 * kWarpgroup);
  }

  // Runs `kAttend` for each of the pair's items.
  template <auto kAttend>
  __device__ __forceinline__ void run() {
    if (number == 1) end_turn();
#pragma unroll 1
    do {
      splits_keys = rows_of(args, item()) <= kGroupRows;
      // The epilogue would otherwise wait for these.
      prefetch_to_l1(args.plan.members + item().first_member +
                     min(int(thread_index()), item().tokens - 1));
      kAttend(*this);
    } while (items.advance(args.plan));
    splits_keys = false;
    if (number == 0) await_turn();
  }
};

template <int kSize>
using WideOutput = Accumulator[kSize / 8];
template <class R>
using WideWeights = Fragment[R::kKeys / kMmaKeys];

template <class Half, class R>
__device__ inline void start_values(WideOutput<R::kSize>& out, WideWeights<R>& weights,
                                    uint32_t buffer) {
  constexpr int kPanels = R::kSize > 64 ? 2 : 1, kParts = R::kSize / 64 / kPanels;
  const Operand values = Operand::in<typename R::Stage>(R::stage(kValueRing, buffer));
  fence_registers(out), fence_registers(weights);
  begin_wgmma();
#pragma unroll
  for (int i = 0; i < R::kKeys / kMmaKeys * kParts; ++i) {
    const int key_block = i / kParts, panel = i % kParts * kPanels;
    wgmma<Half, 8 * kPanels>(
        out + 8 * panel, weights[key_block],
        values + (panel * R::Stage::kPanelBytes + key_block * kMmaKeys * kLineBytes));
  }
  commit_wgmma();
}

// Adds the next `count` stages to `out`, which is zero unless `kContinues` is set. `Keys` is
// `FloatKeys` or `CodeKeys`, and has these functions for each stage:
//   prepare      runs first
//   await        waits for the keys
//   has_arrived  returns whether `await` would return at once
//   multiply     starts the keys' product with the queries
//   take         runs when that product is complete
//   weigh        turns the products into softmax weights
//   release      runs when the weights are complete
//
// The consumer runs `fence_for_wgmma` for what the producer has written, because that fence would
// cost more in the producer.
template <class R, bool kContinues = false, class Keys>
__device__ inline void run_stages(Consumer& consumer, Keys& keys, int count,
                                  WideOutput<R::kSize>& out) {
  using Half = typename Keys::Half;
  constexpr int kRuns = R::kKeys / kMmaKeys;
  // The softmax of this many runs of 16 keys overlaps with the previous stage's PV product. Long
  // heads have no registers for that.
  constexpr int kEarlyRuns = R::kSize < kLongestWholeHead ? kRuns / 2 : 0;
  const uint32_t first_buffer = consumer.value_buffers;
  consumer.value_buffers += count;
  int stage = (first_buffer + consumer.number) & consumer.splits_keys;
  if (stage >= count) return;
  WideWeights<R> weights;
  const auto finish_values = [&](uint32_t buffer) {
    await_wgmma<0>();
    fence_registers(out), fence_registers(weights);
    R::release(kValueRing, buffer, consumer.stride());
  };
  {
    typename Keys::Products products;
    keys.prepare(stage);
    keys.await(stage);
    fence_for_wgmma();
    consumer.await_turn();
    keys.multiply(products, stage);
    consumer.end_turn();
    await_wgmma<0>();
    keys.take(products, stage);
    Pack<float, 2> correction = {{1, 1}};
    keys.weigh(weights, products, stage, [&](const auto& by) { correction = by; }, [] {});
    keys.release(stage);
    if constexpr (kContinues) scale_rows(out, correction);
  }
  bool has_arrived = false;
#pragma unroll 1
  while (stage + consumer.stride() < count) {
    const uint32_t values = first_buffer + stage;
    stage += consumer.stride();
    typename Keys::Products products;
    keys.prepare(stage);
    if (__builtin_expect(!has_arrived, 0)) {
      keys.await(stage);
      R::await_full(kValueRing, values);
      fence_for_wgmma();
    }
    consumer.await_turn();
    keys.multiply(products, stage);
    start_values<Half, R>(out, weights, values);
    consumer.end_turn();
    // The warp is idle now, so it looks for the next iteration's buffers. It must not wait for
    // them, because the producer may need one that this consumer still holds.
    has_arrived =
        keys.has_arrived(stage + consumer.stride()) & R::is_full(kValueRing, first_buffer + stage);
    fence_for_wgmma();
    await_wgmma<1>();
    keys.take(products, stage);
    Pack<float, 2> correction;
    bool rescales = false;
    const auto note_correction = [&](const auto& by) { correction = by, rescales = true; };
    if constexpr (Keys::kGuessesMaxima) {
      // A warp issues its instructions in order, and only three share a scheduler. So one pass over
      // the scores, which hides the other instructions behind the slow exponentials, is faster than
      // finding the maxima first. PV still reads `weights`, so any early ones go to other
      // registers.
      typename Keys::Guess guess(keys, stage);
      Fragment early[kRuns / 2] = {};
      if (guess.is_possible) guess.template weigh<0, kEarlyRuns>(early, products);
      finish_values(values);
      if (guess.is_possible) {
#pragma unroll
        for (int i = 0; i < kEarlyRuns; ++i) weights[i] = early[i];
        guess.template weigh<kEarlyRuns, kRuns>(weights, products);
      }
      if (!guess.is_possible || !guess.try_to_keep())
        keys.weigh(weights, products, stage, note_correction, [] {});
      if (rescales) scale_rows(out, correction);
    } else {
      const auto before_rounding = [&] {
        finish_values(values);
        if (rescales) scale_rows(out, correction);
      };
      keys.weigh(weights, products, stage, note_correction, before_rounding);
    }
    keys.release(stage);
  }
  if (!has_arrived) R::await_full(kValueRing, first_buffer + stage), fence_for_wgmma();
  consumer.await_turn();
  start_values<Half, R>(out, weights, first_buffer + stage);
  consumer.end_turn();
  finish_values(first_buffer + stage);
}

}  // namespace kvslice
