// A work item of 33 to 128 rows on Hopper, as one or two tiles of 64 rows.
//
// With two, the tensor cores multiply one tile while the threads take the softmax of the other.
// The first stage buffer holds the queries, and the other two the keys and values.
#pragma once

#include "attention/output.cuh"
#include "attention/queries.cuh"
#include "attention/stream.cuh"
#include "ptx/wgmma.cuh"

namespace kvslice {

template <class F, int kRowTiles>
class WarpgroupAttention {
 public:
  // `index` is the item's place in shared memory.
  __device__ WarpgroupAttention(const AttentionArgs& args, int index)
      : args_(args),
        item_(shared_memory().items[index]),
        stream_(args, index, 1, /*is_read_once=*/kRowTiles == 1 && F::kSize <= 128) {}

  __device__ void run() {
    RowPlaces<F> places[kRowTiles];
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) places[i] = {args_, item_, first_row(i)};
    stream_.template fetch<true>(2, 0);
    Queries<F> queries[kRowTiles];
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) queries[i] = {args_, places[i]};
    const Softmax start(args_, item_, ItemInputs(args_, item_).publish(args_));
    Softmax softmax[2] = {start, start};
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) store_queries(queries[i], i, softmax[i]);
    if constexpr (F::kIsWidened) {
      await_copies<0>();
      __syncthreads();
      widen<false>(0);
    }
    Accumulator out[kRowTiles][F::kSize / 8] = {};

#pragma unroll 1
    for (int stage = 0; stage < Stages<F>(item_).count; ++stage) {
      const int first_key = Stages<F>(item_).key(stage);
      const int keys = min(F::kStageKeys, item_.end - first_key);
      if constexpr (!F::kIsWidened) await_copies<0>();
#pragma unroll 1
      for (int key = 0; key < keys; key += kKeys) {
        attend(softmax, out, stage, key, first_key + key, key + kKeys >= keys);
      }
    }

#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) write_row(softmax[i / 2], out[i / 2], i / 2, i % 2);
    __syncthreads();
  }

 private:
  using Half = typename F::KeyHalf;
  using ValueHalf = typename F::ValueHalf;
  static constexpr int kKeys = F::kSize <= 128 ? 64 : 32;               // In one product.
  static constexpr int kPanels = F::kSize * sizeof(Half) / kLineBytes;  // Of one head.
  using QueryTile = Swizzled<kRowTiles * kBlockRows>;
  using KeyTile = Swizzled<F::kIsWidened ? kKeys : F::kStageKeys>;

  __device__ static int first_row(int row_tile) {
    return row_tile * kBlockRows + thread_index() / kWarp * kWarpRows;
  }

  __device__ void store_queries(Queries<F>& queries, int row_tile, Softmax& softmax) const {
    queries.convert(args_, softmax.scales);
    const int row = first_row(row_tile) + lane_row();
#pragma unroll
    for (int second = 0; second < 2; ++second) {
      const uint32_t byte = RowPlaces<F>::dimension(0, second) * sizeof(Half);
      const uint32_t first = QueryTile::offset(row, byte / kPieceBytes) + byte % kPieceBytes;
#pragma unroll
      for (int i = 0; i < 2 * Queries<F>::kSteps; ++i) {
        const int step = i / 2, half = i % 2;
        char* to = shared_memory().stages[0] + QueryTile::right_of(first, 2 * step);
        *reinterpret_cast<uint32_t*>(to + 8 * half * kLineBytes) =
            queries.fragments[step].at[2 * second + half];
      }
    }
  }

  // Widens `kKeys` keys, or their values, from the last stage buffer into the second. Adjacent
  // lanes take adjacent rows, so that neither side has bank conflicts. All loads come first, since
  // the compiler would not move one ahead of a store.
  template <bool kIsValue>
  __device__ static void widen(int first_key) {
    constexpr int kThreadsPerRow = kAttentionThreads / kKeys;
    constexpr int kFirst = kIsValue ? F::kHeadPieces : 0;
    constexpr int kPieces = kIsValue ? F::kValuePieces : F::kHeadPieces;
    const uint32_t row = thread_index() % kKeys, first_piece = thread_index() / kKeys;
    const uint32_t from = F::Stage::offset(first_key + row, first_piece);
    const uint32_t to = KeyTile::offset(row, 2 * first_piece);
    Words<kPieceBytes> pieces[kPieces / kThreadsPerRow];
#pragma unroll
    for (int piece = 0; piece < kPieces; piece += kThreadsPerRow) {
      pieces[piece / kThreadsPerRow] = load_words<kPieceBytes>(
          shared_memory().stages[2] + F::Stage::right_of(from, kFirst + piece));
    }
#pragma unroll
    for (int piece = 0; piece < F::kHeadPieces; piece += kThreadsPerRow) {
      const auto& bytes = pieces[piece % kPieces / kThreadsPerRow];
      const auto widened = [&](uint32_t word) {
        return kIsValue ? F::template widen_value<false>(word, piece / kPieces)
                        : F::widen_key(word);
      };
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto low = widened(bytes.at[2 * i]), high = widened(bytes.at[2 * i + 1]);
        char* place = shared_memory().stages[1] + KeyTile::right_of(to, 2 * (kFirst + piece) + i);
        store(reinterpret_cast<uint32_t*>(place),
              Fragment{{low.at[0], low.at[1], high.at[0], high.at[1]}});
      }
    }
  }

  // Attends to `kKeys` keys, from `offset` in the stage and `key` in the sequence. Values are
  // widened while the tensor cores multiply the keys, and the next keys while they multiply the
  // values.
  __device__ void attend(Softmax (&softmax)[2], Accumulator (&out)[kRowTiles][F::kSize / 8],
                         int stage, int offset, int key, bool ends_stage) {
    SharedMemory& shared = shared_memory();
    if (F::kIsWidened || offset == 0) {
      publish_to_wgmma();
      __syncthreads();
    }
    const int held = F::kIsWidened ? 1 : 2 - stage % 2;
    const Operand queries = Operand::at(shared_address(shared.stages[0]));
    const Operand keys = Operand::at(shared_address(shared.stages[held])) +
                         (F::kIsWidened ? 0 : offset * kLineBytes);
    Accumulator scores[kRowTiles][kKeys / 8];
    begin_wgmma();
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i)
      start_scores(scores[i], queries + i * kBlockRows * kLineBytes, keys);
    if constexpr (F::kIsWidened) {
      widen<true>(offset);
      publish_to_wgmma();
      __syncthreads();
    }
    if (F::kIsWidened ? ends_stage : offset == 0) stream_.fetch(3 - held, 1 - stage % 2);
    const float* steps = steps_of_stage(stage % 2) + 2 * offset;

    Fragment weights[kRowTiles][kKeys / 16];
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
      await_wgmma<kRowTiles - 1>();
      pin(scores[i]);
      if constexpr (F::kIsCompact) apply_steps(scores[i], steps);
      softmax[i].template update<F>(scores[i], out[i], args_, item_, first_row(i), key);
      if constexpr (F::kIsCompact) apply_steps(scores[i], steps + kMmaKeys);
#pragma unroll
      for (int j = 0; j < kKeys / 16; ++j) weights[i][j] = rounded<ValueHalf>(scores[i] + 2 * j);
      pin(out[i]), pin(weights[i]);
      begin_wgmma();
      start_values(out[i], weights[i], keys + kPanels * KeyTile::kPanelBytes);
    }
    if constexpr (F::kIsWidened) {
      await_copies<0>();
      __syncthreads();
      widen<false>(ends_stage ? 0 : offset + kKeys);
    }
    await_wgmma<0>();
#pragma unroll
    for (auto& each : out) pin(each);
  }

  __device__ static void start_scores(Accumulator (&scores)[kKeys / 8], Operand queries,
                                      Operand keys) {
    constexpr int kColumnBytes = 16 * sizeof(Half), kPanelSteps = kLineBytes / kColumnBytes;
    wgmma_transposed<Half, false>(scores, queries, keys);
#pragma unroll
    for (int step = 1; step < F::kSize / 16; ++step) {
      const int panel = step / kPanelSteps, column = step % kPanelSteps * kColumnBytes;
      wgmma_transposed<Half, true>(scores, queries + (panel * QueryTile::kPanelBytes + column),
                                   keys + (panel * KeyTile::kPanelBytes + column));
    }
    commit_wgmma();
  }

  __device__ static void start_values(Accumulator (&out)[F::kSize / 8],
                                      const Fragment (&weights)[kKeys / 16], Operand values) {
#pragma unroll
    for (int i = 0; i < kKeys / 16 * kPanels; ++i) {
      const int step = i / kPanels, panel = i % kPanels;
      wgmma<ValueHalf>(out + 8 * panel, weights[step],
                       values + (panel * KeyTile::kPanelBytes + step * 16 * kLineBytes));
    }
    commit_wgmma();
  }

  __device__ void write_row(const Softmax& softmax, const Accumulator (&out)[F::kSize / 8],
                            int row_tile, int half) const {
    const Weight weight = softmax.row_weight(half);
    const int row = first_row(row_tile) + 8 * half + lane_row(), t = lane_column();
    if (row >= rows_of(args_, item_)) return;
    RowTarget(args_, item_, row, weight, t == 0)
        .store_each<F::kSize / 8>(args_, 2 * t, 8, [&](int i) {
          return Pack<float, 2>{{out[i].at[2 * half], out[i].at[2 * half + 1]}};
        });
  }

  const AttentionArgs& args_;
  const WorkItem& item_;
  KeyStream<F> stream_;
};

template <class F>
__device__ inline void attend_with_wgmma(const AttentionArgs& args, int index) {
  if constexpr (max_item_rows(F::kSize) > kBlockRows) {
    if (rows_of(args, shared_memory().items[index]) > kBlockRows) {
      return WarpgroupAttention<F, 2>(args, index).run();
    }
  }
  WarpgroupAttention<F, 1>(args, index).run();
}

}  // namespace kvslice
