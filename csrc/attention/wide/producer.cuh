// The producer is the warpgroup that fills the ring buffers for wide items.
#pragma once

#include "attention/wide/ring.cuh"
#include "ptx/async_copy.cuh"

namespace kvslice {

// Each team of threads copies 16 keys of a stage, so a thread needs only one entry of the block
// table. A thread converts the vectors that it copied itself, so no thread waits for another.
template <class F>
class Producer {
 public:
  __device__ Producer(const AttentionArgs& args, int kv_head, PairItems items)
      : args_(args), kv_head_(kv_head), items_(items) {}

  // The values lag one stage behind the keys, which is the order in which the consumers need them.
  __device__ void run() {
    look_up();
    pdl_wait();
    Source previous = {};
#pragma unroll 1
    for (int stage = 0; stage <= stages_ + F::kIsQuantized; ++stage) {
      const Source source = stage < stages_ ? take(stage) : Source{};
      fill<kKeyRing>(stage, source);
      fill<kValueRing>(stage - 1, previous);
      previous = source;
    }
  }

 private:
  using R = Ring<F>;
  using Run = KeyRun<F>;
  static constexpr int kTeam = kWarpgroup / (R::kKeys / kMmaKeys);

  // A thread copies one 16-byte vector from every `kRowsAtOnce`-th row of its team's keys or
  // values.
  template <bool kIsValue>
  struct CopyLayout {
    static constexpr int kVectors = kIsValue ? F::kValueVectors : F::kHeadVectors;
    static constexpr int kRowsAtOnce = kTeam / kVectors;
    const uint32_t thread = thread_index();
    const uint32_t vector = thread % kVectors, row = thread % kTeam / kVectors;
    const uint32_t stage_row = thread / kTeam * kMmaKeys + row;

    __device__ uint32_t raw_offset(uint32_t rows) const {
      return (rows / kRowsAtOnce * kWarpgroup + thread) * kVectorBytes;
    }
  };

  // A warp's lanes hold the runs of its teams' upcoming stages.
  static constexpr int kWarpTeams = kWarp / kTeam, kStagesAtOnce = kWarp / kWarpTeams;

  // Finds the runs of an item's next stages, if there are any, and adds them to `stages_`. This
  // issues the loads, and does not wait for them.
  __device__ void look_up() {
    const WorkItem& item = items_.current();
    if (item_stage_ == Stages<R::kKeys>(item).count) {
      if (!items_.advance(args_.plan)) return;
      item_stage_ = 0;
    }
    const Stages<R::kKeys> stages(item);
    const int count = min(stages.count - item_stage_, kStagesAtOnce);
    const uint32_t thread = thread_index();
    // Stage s lies in the lanes of s modulo `kStagesAtOnce`.
    const int ahead = (thread % kWarp / kWarpTeams - stages_) % kStagesAtOnce;
    const int team = thread / kWarp * kWarpTeams + thread % kWarpTeams;
    if (ahead < count)
      own_ = Run::at(args_, item, stages.key(item_stage_ + ahead) + team * kMmaKeys);
    stages_ += count, item_stage_ += count;
  }

  // This is a team's run, with its block checked.
  struct Source {
    Run run;
    bool is_whole;  // No thread of the warp has a row to zero.
  };

  __device__ Source take(uint32_t stage) {
    const int lane = stage * kWarpTeams + thread_index() % kWarp / kTeam;
    Run run = {__shfl_sync(kAllLanes, own_.block, lane), __shfl_sync(kAllLanes, own_.rows, lane)};
    const bool is_whole =
        __all_sync(kAllLanes, run.is_whole() && uint32_t(run.block) < args_.blocks.limit);
    if (__builtin_expect(!is_whole, 0)) run.block = checked(args_.blocks, run.block);
    if (__builtin_expect(stage + 1 == stages_, 0)) look_up();
    return {run, is_whole};
  }

  __device__ bool exists(int stage) const { return uint32_t(stage) < stages_; }

  // Raw buffers hold quantised bytes until they are converted. They are numbered in the order of
  // the copies: keys 0, keys 1, values 0, keys 2, values 1 and so on.
  __device__ static int raw_number(bool is_value, int stage) { return 2 * stage + 3 * is_value; }

  template <bool kIsValue>
  __device__ void fill(int stage, const Source& source) const {
    if constexpr (F::kIsQuantized) {
      if (exists(stage)) copy<kIsValue>(stage, source);
      commit_copies();
      await_copies<R::kRaw - 1>();
      // The copy that has now arrived is the one whose raw number is `kRaw` - 1 lower.
      constexpr bool kConvertsValues = kIsValue != (R::kRaw - 1) % 2;
      const int ready = stage + (3 * kIsValue - (R::kRaw - 1) - 3 * kConvertsValues) / 2;
      if (exists(ready)) convert<kConvertsValues>(ready);
    } else if (exists(stage)) {
      R::await_empty(kIsValue, stage);
      copy<kIsValue>(stage, source);
      R::full(kIsValue, stage).arrive_after_copies();
    }
  }

  template <bool kIsValue>
  __device__ void copy(int stage, const Source& source) const {
    __builtin_expect(source.is_whole, 1) ? copy<kIsValue, true>(stage, source.run)
                                         : copy<kIsValue, false>(stage, source.run);
  }

  template <bool kIsValue, bool kIsWhole>
  __device__ void copy(int stage, const Run& run) const {
    const CopyLayout<kIsValue> layout;
    const PagedCache& cache = kIsValue ? args_.value : args_.key;
    const uint32_t count = run.valid_rows(run.block);
    const char* from = cache.data + kv_head_ * cache.head + Run::block_offset(cache, run.block) +
                       run.offset(cache, 0);
    if constexpr (F::kIsCompact && !kIsValue) {
      const uint32_t to = shared_address(R::scales(stage));
#pragma unroll
      for (uint32_t done = 0; done < kTileScales; done += kTeam) {
        const uint32_t scale = done + layout.thread % kTeam;
        copy_word_async(
            to + (layout.thread / kTeam * kTileScales + scale_place(scale)) * sizeof(float),
            from + Run::kScalesOffset + scale * sizeof(float),
            kIsWhole || scale % kMmaKeys - run.begin() < count);
      }
    }
    const uint32_t row_bytes = F::kIsCompact ? layout.kVectors * kVectorBytes : cache.slot;
    from += layout.row * row_bytes + layout.vector * kVectorBytes;
    const uint32_t first = layout.row - run.begin();
    const uint32_t to = shared_address(R::stage(kIsValue, stage)) +
                        R::Stage::offset(layout.stage_row, layout.vector);
    // Another item seldom reads the keys of an item with so few rows, so L2 may evict them first.
    const uint64_t policy = l2_policy(rows_of(args_, items_.current()) <= kGroupRows);
#pragma unroll
    for (uint32_t rows = 0; rows < kMmaKeys; rows += layout.kRowsAtOnce) {
      const bool is_valid = kIsWhole || first + rows < count;
      if constexpr (F::kIsQuantized) {
        copy_async(shared_address(R::raw(raw_number(kIsValue, stage))) + layout.raw_offset(rows),
                   from, is_valid);
      } else {
        copy_async_with(R::Stage::below(to, rows), from, is_valid, policy);
      }
      from += layout.kRowsAtOnce * row_bytes;
    }
  }

  // Converts a raw buffer to float16, so each vector becomes two.
  template <bool kIsValue>
  __device__ static void convert(int stage) {
    using Layout = CopyLayout<kIsValue>;
    using Order = VectorOrder<F, kIsValue>;
    const Layout layout;
    constexpr int kNibbles = F::kHeadVectors / Layout::kVectors;
    const char* const from = R::raw(raw_number(kIsValue, stage));
    char* const to = R::stage(kIsValue, stage);
    const uint32_t first = R::Stage::offset(layout.stage_row, Order::place(2 * layout.vector));
    convert_vectors<kMmaKeys / Layout::kRowsAtOnce>(
        [&](int pass) { return from + layout.raw_offset(pass * Layout::kRowsAtOnce); },
        [&] { R::await_empty(kIsValue, stage); },
        [&](int pass, const Fragment& bytes) {
#pragma unroll
          for (int i = 0; i < 2 * kNibbles; ++i) {
            const int half = i % 2, nibble = i / 2;
            const auto converted = [&](int j) {
              const uint32_t word = bytes.at[2 * half + j];
              return kIsValue ? F::template decode_value<false>(word, nibble) : F::decode_key(word);
            };
            const auto low = converted(0), high = converted(1);
            const uint32_t place =
                R::Stage::right_of(R::Stage::below(first, pass * Layout::kRowsAtOnce),
                                   Order::place(2 * nibble * Layout::kVectors + half));
            store(reinterpret_cast<uint32_t*>(to + place),
                  Fragment{{low.at[0], low.at[1], high.at[0], high.at[1]}});
          }
        });
    R::full(kIsValue, stage).arrive();
  }

  const AttentionArgs& args_;
  const int kv_head_;
  PairItems items_;
  // These count the stages looked up so far, in total and in the current item.
  int stages_ = 0, item_stage_ = 0;
  Run own_ = {};
};

}  // namespace kvslice
