// This mainloop runs narrow items, which have few rows. They are memory-bound, so the copies
// continue without a pause from one item into the next.
#pragma once

#include "attention/narrow/epilogue.cuh"
#include "attention/narrow/stream.cuh"
#include "attention/queries.cuh"

namespace kvslice {

// This selects how the softmax weights P enter the product with V. If P is split into a rounded
// 16-bit term and its rounding error, only the final rounding shows in the output.
enum class Weights {
  kStacked,      // With at most 8 rows, the error terms use the idle rows 8 to 15 of the same mma.
  kTwoProducts,  // A 16-bit cache is memory-bound, so a second mma for the error terms is free.
  kRounded,
};

// These are one warp's two products, QK and PV, with `kKeys` keys of a stage. A quantised cache is
// converted in registers.
template <class F, class Stage = Swizzled<kStageKeys<F>>,
          int kRuns = (kStageKeys<F> >= 128 ? 2 : 1)>
struct WarpProducts {
  static constexpr int kTiles = kRuns, kKeys = kTiles * kMmaKeys;

  // `keys` is the address of the first key's row. Each call of `use` gets two adjacent 16-byte
  // vectors of 8 keys.
  template <class Use>
  __device__ static void each_key_fragment(uint32_t keys, Use use) {
    const int lane = threadIdx.x % kWarp;
    keys += Stage::offset(lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
    for (int vector = 0; vector < F::kHeadVectors; vector += 2) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        const Fragment k = load_matrices<false>(Stage::right_of(keys, vector) +
                                                tile * kMmaKeys * Stage::kRowBytes);
        use(vector, 2 * tile, k.at[0], k.at[1]);
        use(vector, 2 * tile + 1, k.at[2], k.at[3]);
      }
    }
  }

  // Computes the scores QK. If `kHalves` is 1, rows 8 to 15 of the left operand hold the next 16
  // dimensions of rows 0 to 7. That halves the query's registers, and gives two short chains of mma
  // instructions, each of which uses only half of its output rows.
  template <int kHalves, class Q>
  __device__ static void score(Accumulator (&scores)[2 * kTiles], const Queries<Q>& queries,
                               uint32_t keys) {
    using Half = typename F::Half;
    Accumulator odd[2 * kTiles] = {};
    const auto add = [&](int column, int dim_block, uint32_t first_dims, uint32_t last_dims) {
      if constexpr (kHalves == 1) {
        const Fragment &a = queries.fragments[dim_block & ~1],
                       &b = queries.fragments[dim_block | 1];
        mma<Half>((dim_block % 2 ? odd : scores)[column], {{a.at[0], b.at[0], a.at[2], b.at[2]}},
                  first_dims, last_dims);
      } else {
        mma<Half>(scores[column], queries.fragments[dim_block], first_dims, last_dims);
      }
    };
    each_key_fragment(keys, [&](int vector, int column, uint32_t first, uint32_t last) {
      if constexpr (F::kIsFp8) {
        const auto low = e4m3_to_half(first), high = e4m3_to_half(last);
        add(column, vector, low.at[0], low.at[1]);
        add(column, vector + 1, high.at[0], high.at[1]);
      } else {
        add(column, vector / 2, first, last);
      }
    });
    if constexpr (kHalves == 1) {
#pragma unroll
      for (int i = 0; i < 4 * kTiles; ++i) scores[i / 2].at[i % 2] += odd[i / 2].at[2 + i % 2];
    }
  }

  // Computes the scores on a compact cache, as integer products with the key codes. If `kHalves` is
  // 1, rows 8 to 15 of the left operand hold the low bytes of rows 0 to 7.
  template <int kHalves>
  __device__ static void score_codes(Accumulator (&scores)[2 * kTiles], const Queries<F>& queries,
                                     uint32_t keys) {
    Pack<int, 4> sums[2 * kTiles][kHalves] = {};
    const auto part = [&](int column, int is_low, int i) -> int& {
      return kHalves == 1 ? sums[column][0].at[2 * is_low + i] : sums[column][is_low].at[i];
    };
#pragma unroll
    for (int i = 0; i < 4 * kTiles * kHalves; ++i) {
      part(i / (2 * kHalves), 1, i % (2 * kHalves)) = queries.zero_points[i / 2 % kHalves];
    }
    each_key_fragment(keys, [&](int vector, int column, uint32_t first, uint32_t last) {
      const uint32_t *a = queries.fragments[vector].at, *b = queries.fragments[vector + 1].at;
      if constexpr (kHalves == 1) {
        mma_bytes(sums[column][0], {{a[0], a[2], b[0], b[2]}}, first, last);
      } else {
        mma_bytes(sums[column][0], {{a[0], a[1], b[0], b[1]}}, first, last);
        mma_bytes(sums[column][1], {{a[2], a[3], b[2], b[3]}}, first, last);
      }
    });
#pragma unroll
    for (int column = 0; column < 2 * kTiles; ++column) {
#pragma unroll
      for (int i = 0; i < 2 * kHalves; ++i) {
        scores[column].at[i] = 256 * part(column, 0, i) + part(column, 1, i);
      }
    }
  }

  // Adds PV, the softmax weights times the values, to `out`.
  template <Weights kForm, class Layout>
  __device__ static void add_values(typename Layout::Output& out,
                                    const Accumulator (&weights)[2 * kTiles], uint32_t keys) {
    // A weight times its value's scale needs bfloat16's range. Adding the rounding error as a
    // second term makes up for bfloat16's low precision.
    constexpr bool kNeedsRange = F::kIsCompact && kForm != Weights::kRounded;
    using Half = std::conditional_t<kNeedsRange, __nv_bfloat16, typename F::Half>;
    constexpr int kValueVectors = F::kValueVectors / Layout::kParts;
    constexpr int kTerms = kForm == Weights::kTwoProducts ? 2 : 1;
    const int lane = threadIdx.x % kWarp;
    keys += Stage::offset(lane % 16, lane / 16 + Layout::part() * kValueVectors);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      Fragment terms[kTerms] = {rounded<Half>(weights + 2 * tile)};
      const Fragment error = rounding_error<Half>(weights + 2 * tile, terms[0]);
      if constexpr (kForm == Weights::kTwoProducts) terms[1] = error;
      if constexpr (kForm == Weights::kStacked)
        terms[0].at[1] = error.at[0], terms[0].at[3] = error.at[2];
      const auto add = [&](Accumulator& sum, uint32_t first_keys, uint32_t last_keys) {
#pragma unroll
        for (const Fragment& term : terms) mma<Half>(sum, term, first_keys, last_keys);
      };
#pragma unroll
      for (int vector = 0; vector < kValueVectors; vector += 2) {
        const Fragment v = load_matrices<true>(Stage::right_of(keys, F::kHeadVectors + vector) +
                                               tile * kMmaKeys * kLineBytes);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if constexpr (F::kIsQuantized) {
#pragma unroll
            for (int nibble = 0; nibble < F::kValuesPerByte; ++nibble) {
              // A word holds two dimensions of two keys. Sort its bytes by dimension.
              const auto first = F::template decode_value<true, Half>(v.at[2 * i], nibble);
              const auto last = F::template decode_value<true, Half>(v.at[2 * i + 1], nibble);
              Accumulator* const pair = out + 2 * (nibble * kValueVectors + vector + i);
              add(pair[0], first.at[0], last.at[0]);
              add(pair[1], first.at[1], last.at[1]);
            }
          } else {
            add(out[vector + i], v.at[2 * i], v.at[2 * i + 1]);
          }
        }
      }
    }
  }
};

// These are an item's inputs from global memory, other than its queries, keys and values.
struct ItemInputs {
  Member member = {};
  float query_scale, key_scale, value_scale;

  // This issues the loads, and does not wait for them.
  __device__ ItemInputs(const AttentionArgs& args, const WorkItem& item, int kv_head)
      : query_scale(scale_of(args.query_scale, kv_head)),
        key_scale(scale_of(args.key_scale, kv_head)),
        value_scale(scale_of(args.value_scale, kv_head)) {
    if (thread_index() < item.tokens)
      member = args.plan.members[item.first_member + thread_index()];
  }

  // Stores the epilogue's inputs in shared memory, and returns the softmax scale. Call this only
  // after every warp has finished the previous item's epilogue.
  template <class Memory>
  __device__ float publish(const AttentionArgs& args, Memory& memory) const {
    if (thread_index() < kGroupRows) memory.members[thread_index()] = member;
    if (thread_index() == 0) memory.value_scale = value_scale;
    return args.scale * query_scale * key_scale;
  }
};

// Computes the first `count` work items in shared memory. An item without tokens is always the only
// one. It reads no keys and writes no output.
template <class F>
class NarrowAttention {
 public:
  __device__ NarrowAttention(const AttentionArgs& args, Warpgroup group, int count)
      : args_(args),
        group_(group),
        count_(count),
        stream_(args, group, group.memory().items[0].tokens ? count : 0,
                /*is_read_once=*/max_item_rows(F::kSize) > kMaxNarrowRows || !args.shape.share) {}

  __device__ void run() {
#pragma unroll 1
    for (int i = 0; i < count_; ++i) {
      const WorkItem& item = group_.memory().items[i];
      const int first_row = WarpLayout<F, 2>(rows_of(args_, item)).first_row;
      const RowPointers<F> pointers(args_, item, group_.kv_head, first_row);
      if (i == 0 && item.tokens) stream_.template fetch<true>(0);
      Queries<F> queries(args_, pointers);
      const ItemInputs inputs(args_, item, group_.kv_head);
      next_stage(/*fills_pipeline=*/i == 0 && kBuffers<F> > 2);
      Softmax softmax(args_, item, inputs.publish(args_, group_.memory()));
      const int tokens = item.tokens ? item.tokens : args_.shape.max_query_len;
      if (tokens * args_.group.divisor <= kWarpRows / 2) {
        attend<Weights::kStacked>(item, queries, softmax);
      } else {
        attend<F::kIsQuantized ? Weights::kRounded : Weights::kTwoProducts>(item, queries, softmax);
      }
    }
  }

 private:
  using Products = WarpProducts<F>;

  // Waits for the next stage, and starts a copy into the buffer that all warps have finished with.
  // With `fills_pipeline`, it first starts the copy of stage 1. The loop exists so that `fetch` is
  // inlined only once.
  __device__ void next_stage(bool fills_pipeline = false) {
#pragma unroll 1
    for (int is_ahead = fills_pipeline; is_ahead >= 0; --is_ahead) {
      if (!is_ahead) {
        await_copies<kBuffers<F> - 2>();
        group_.sync();
      }
      stream_.fetch(is_ahead ? 1 : buffer_);
    }
    buffer_ = buffer_ == kBuffers<F> - 1 ? 0 : buffer_ + 1;
  }

  template <Weights kForm>
  __device__ void attend(const WorkItem& item, Queries<F>& queries, Softmax& softmax) {
    constexpr int kHalves = kForm == Weights::kStacked ? 1 : 2;
    using Layout = WarpLayout<F, kHalves>;
    const Layout layout(rows_of(args_, item));
    const int key_stride = layout.key_groups * Products::kKeys;
    queries.template convert<kHalves, QueryForm::kIntegers>(args_, softmax.scales);
#if __CUDA_ARCH__ >= 1000
    if constexpr (kHalves == 1 && F::kSize >= kLongestWholeHead && !F::kIsCompact)
      queries.move_first_half();
#endif
    typename Layout::Output out = {};

#pragma unroll 1
    for (int stage = 0;; next_stage()) {
      const Stages<kStageKeys<F>> stages(item);
      const int first_key = stages.key(stage), keys = min(kStageKeys<F>, item.end - first_key);
#pragma unroll 1
      for (int key = layout.key_group * Products::kKeys; key < keys; key += key_stride) {
        const uint32_t tile = shared_address(group_.memory().stages[buffer_]) + key * kLineBytes;
        Accumulator scores[2 * Products::kTiles] = {};
        const float* kv_scales = group_.kv_scales(buffer_) + 2 * key;
        if constexpr (F::kIsCompact) {
          Products::template score_codes<kHalves>(scores, queries, tile);
        } else {
          Products::template score<kHalves>(scores, queries, tile);
        }
        softmax.update<F, kHalves>(scores, kv_scales, args_, item, layout.first_row,
                                   first_key + key,
                                   [&](const auto& correction) { scale_rows(out, correction); });
        Products::template add_values<kForm, Layout>(out, scores, tile);
        if (kHalves == 1 && kStageKeys<F> <= Layout::kMaxGroups * Products::kKeys) break;
      }
      if (++stage >= stages.count) break;
    }
    if constexpr (kHalves == 1) {
#pragma unroll
      for (Accumulator& each : out) each.at[0] += each.at[2], each.at[1] += each.at[3];
    } else if constexpr (F::kIsCompact) {
      scale_rows(out, softmax.row_scales.of_row);
    }
    write_results<kHalves>(args_, group_, item, layout, softmax, out,
                           group_.memory().stages[buffer_]);
  }

  const AttentionArgs& args_;
  const Warpgroup group_;
  const int count_;
  KeyStream<F> stream_;
  int buffer_ = kBuffers<F> - 1;  // This buffer holds the current stage.
};

// Between two layers, the model's weights evict this kernel's code from every cache. In a small
// step, fetching the code again takes longer than the attention itself. So an idle partition runs
// an item without tokens, which waits for no keys and therefore fetches the code ahead of the other
// partitions. Half of these items go through the mainloop, and half go straight to the epilogue.
__device__ inline WorkItem empty_item(Warpgroup group) {
  WorkItem item = {};
  item.begin = item.end = (blockIdx.x + group.number) % 2;
  return item;
}

// Puts `prepare(item)` in shared memory for the next of a partition's `count` items, and returns
// their number.
template <class Group, class Prepare>
__device__ inline int load_items(const AttentionArgs& args, Group group, const WorkItem& first,
                                 int done, int count, Prepare prepare) {
  if (done) group.sync();
  const int some = min(count - done, kItemsAtOnce), index = done + thread_index();
  if (thread_index() < some) {
    const WorkItem item = index ? args.plan.items[first.next + index - 1] : first;
    group.memory().items[thread_index()] = prepare(item);
  }
  group.sync();
  return some;
}

// Runs a partition's items.
template <class F>
__device__ inline void run_narrow_items(const AttentionArgs& args, Warpgroup group,
                                        const WorkItem& first) {
  const auto or_empty = [&](const WorkItem& item) {
    return item.tokens ? item : empty_item(group);
  };
  const int count = 1 + first.stop - first.next;
#pragma unroll 1
  for (int done = 0; done < count; done += kItemsAtOnce) {
    const int some = load_items(args, group, first, done, count, or_empty);
    NarrowAttention<F>(args, group, some).run();
  }
}

}  // namespace kvslice
