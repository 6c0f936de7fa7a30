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
  __device__ Producer(const AttentionArgs& args, Warpgroup group, const WorkItem& first)
      : args_(args), kv_head_(group.kv_head), items_(group, first) {}

  // The values lag one stage behind the keys, which is the order in which the consumers need them.
  __device__ void run() {
    Run next = look_up(), previous = {};
    pdl_wait();
#pragma unroll 1
    for (int stage = 0; stage <= stages_ + F::kIsQuantized; ++stage) {
      const Run own = next;
      if (stage < stages_) next = look_up();
      fill<kKeyRing>(stage, own);
      fill<kValueRing>(stage - 1, previous);
      previous = own;
    }
    commit_copies();
    await_copies<0>();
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

  // Finds this thread's keys of the next stage, if there is one, and adds it to `stages_`.
  __device__ Run look_up() {
    const WorkItem& item = items_.current();
    if (item_stage_ == Stages<R::kKeys>(item).count) {
      if (!items_.advance(args_.plan)) return {};
      item_stage_ = 0;
    }
    ++stages_;
    const int key = Stages<R::kKeys>(item).key(item_stage_++);
    return Run::at(args_, item, key + thread_index() / kTeam * kMmaKeys);
  }

  __device__ bool exists(int stage) const { return uint32_t(stage) < stages_; }

  // Raw buffers hold quantised bytes until they are converted. They are numbered in the order of
  // the copies: keys 0, keys 1, values 0, keys 2, values 1 and so on.
  __device__ static int raw_number(bool is_value, int stage) { return 2 * stage + 3 * is_value; }

  template <bool kIsValue>
  __device__ void fill(int stage, const Run& run) const {
    if constexpr (F::kIsQuantized) {
      if (exists(stage)) copy<kIsValue>(stage, run);
      commit_copies();
      await_copies<R::kRaw - 1>();
      // The copy that has now arrived is the one whose raw number is `kRaw` - 1 lower.
      constexpr bool kConvertsValues = kIsValue != (R::kRaw - 1) % 2;
      const int ready = stage + (3 * kIsValue - (R::kRaw - 1) - 3 * kConvertsValues) / 2;
      if (exists(ready)) convert<kConvertsValues>(ready);
    } else if (exists(stage)) {
      R::empty(kIsValue, stage).await(R::phase(stage) + 1);
      copy<kIsValue>(stage, run);
      R::full(kIsValue, stage).arrive_after_copies();
    }
  }

  template <bool kIsValue>
  __device__ void copy(int stage, const Run& run) const {
    const CopyLayout<kIsValue> layout;
    const PagedCache& cache = kIsValue ? args_.value : args_.key;
    const int block = checked(args_.blocks, run.block);
    const uint32_t count = run.valid_rows(block);
    const char* from = cache.data + kv_head_ * cache.head + Run::block_offset(cache, block);
    if constexpr (F::kIsCompact && !kIsValue) {
#pragma unroll
      for (uint32_t done = 0; done < kTileScales; done += kTeam) {
        const uint32_t scale = done + layout.thread % kTeam;
        copy_word_async(
            shared_address(R::kv_scales(stage) + layout.thread / kTeam * kTileScales + scale),
            from + run.offset(cache, 0) + Run::kScalesOffset + scale * sizeof(float),
            scale % kMmaKeys - run.begin() < count);
      }
    }
    from += run.offset(cache, layout.row) + layout.vector * kVectorBytes;
    const uint32_t first = layout.row - run.begin();
    const uint32_t to = shared_address(R::stage(kIsValue, stage)) +
                        R::Stage::offset(layout.stage_row, layout.vector);
    // Another item seldom reads the keys of an item with so few rows, so L2 may evict them first.
    const uint64_t policy = l2_policy(rows_of(args_, items_.current()) <= kGroupRows);
#pragma unroll
    for (uint32_t rows = 0; rows < kMmaKeys; rows += layout.kRowsAtOnce) {
      if constexpr (F::kIsQuantized) {
        copy_async(shared_address(R::raw(raw_number(kIsValue, stage))) + layout.raw_offset(rows),
                   from, first + rows < count);
      } else {
        copy_async_with(R::Stage::below(to, rows), from, first + rows < count, policy);
      }
      from += layout.kRowsAtOnce * cache.slot;
    }
  }

  // Converts a raw buffer to float16, so each vector becomes two adjacent ones. Threads that write
  // to an odd panel store their second vector first, which avoids bank conflicts with the others.
  template <bool kIsValue>
  __device__ static void convert(int stage) {
    const CopyLayout<kIsValue> layout;
    constexpr int kNibbles = F::kHeadVectors / layout.kVectors;
    const char* const from = R::raw(raw_number(kIsValue, stage));
    char* const to = R::stage(kIsValue, stage);
    const bool is_swapped = layout.kVectors > 4 && layout.vector / 4 % 2;
    const uint32_t first = R::Stage::offset(layout.stage_row, 2 * layout.vector + is_swapped);
    auto next = load_words<kVectorBytes>(from + layout.raw_offset(0));
    R::empty(kIsValue, stage).await(R::phase(stage) + 1);
#pragma unroll
    for (uint32_t rows = 0; rows < kMmaKeys; rows += layout.kRowsAtOnce) {
      const auto bytes = next;
      if (rows + layout.kRowsAtOnce < kMmaKeys) {
        next = load_words<kVectorBytes>(from + layout.raw_offset(rows + layout.kRowsAtOnce));
      }
#pragma unroll
      for (int i = 0; i < 2 * kNibbles; ++i) {
        const int half = i % 2, nibble = i / 2;
        const auto converted = [&](int j) {
          const uint32_t word = is_swapped ? bytes.at[2 - 2 * half + j] : bytes.at[2 * half + j];
          return kIsValue ? F::template decode_value<false>(word, nibble) : F::decode_key(word);
        };
        const auto low = converted(0), high = converted(1);
        const uint32_t place =
            R::Stage::right_of(R::Stage::below(first, rows), 2 * nibble * layout.kVectors + half);
        store(reinterpret_cast<uint32_t*>(to + place),
              Fragment{{low.at[0], low.at[1], high.at[0], high.at[1]}});
      }
    }
    R::full(kIsValue, stage).arrive();
  }

  const AttentionArgs& args_;
  const int kv_head_;
  PairItems<F> items_;
  // These count the stages looked up so far, in total and in the current item.
  int stages_ = 0, item_stage_ = 0;
};

}  // namespace kvslice
