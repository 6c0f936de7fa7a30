// This mainloop runs work items on kvslice_int4. An item first reads its codes, then rotates its
// sums back, and then reads its recent tokens as a narrow item on a 16-bit cache does.
#pragma once

#include "attention/int4/codes.cuh"

namespace kvslice {

// Computes the first `count` work items in shared memory. An item without tokens is always the only
// one. It reads no keys and writes no output.
template <int kSize>
class Int4Attention {
 public:
  __device__ Int4Attention(const AttentionArgs& args, const RecentCache& recent,
                           Int4Group<kSize> group, int count)
      : args_(args),
        group_(group),
        count_(count),
        stream_(args, recent, group, group.memory().items[0].tokens ? count : 0) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (int i = 0; i < count_; ++i) {
      const WorkItem& item = group_.memory().items[i];
      const int rows =
          (item.tokens ? item.tokens : args_.shape.max_query_len) * args_.group.divisor;
      const RowPointers<Codes> pointers(args_, item, group_.kv_head,
                                        Layout<2>(rows_of(args_, item)).first_row);
      if (i == 0 && item.tokens) pdl_wait();
      Queries<Codes> queries(args_, pointers);
      const ItemInputs inputs(args_, item, group_.kv_head);
      if (i == 0) stream_.fetch(0);
      next_stage();
      Softmax softmax(args_, item, inputs.publish(args_, group_.memory()));
      rows <= kWarpRows / 2 ? attend<1>(item, queries, softmax) : attend<2>(item, queries, softmax);
    }
  }

 private:
  using Codes = CodeTraits<kSize>;
  using Recent = RecentTraits<kSize>;
  using Stages = Int4Stages<kSize>;

  // A warp holds whole heads, as the rotation needs, and ends with a 16-bit cache's accumulators.
  struct Results : Codes {
    static constexpr bool kIsQuantized = false;
  };
  template <int kHalves>
  using Layout = WarpLayout<Results, kHalves>;

  // Waits for the next stage, and starts a copy into the buffer that all warps have finished with.
  __device__ void next_stage() {
    await_copies<0>();
    group_.sync();
    stream_.fetch(buffer_);
    buffer_ ^= 1;
  }

  __device__ char* stage() const { return group_.memory().stages[buffer_]; }

  template <int kHalves>
  __device__ __forceinline__ void attend(const WorkItem& item, Queries<Codes>& queries,
                                         Softmax& softmax) {
    const Layout<kHalves> layout(rows_of(args_, item));
    const float scale = softmax.scales[0];
    typename Layout<kHalves>::Output out = {};
    if (Stages(item).of_codes) attend_to_codes(item, layout, queries, softmax, out);
    softmax.scales[0] = softmax.scales[1] = scale;
    if (Stages(item).of_recent) attend_to_recent(item, layout, softmax, out);
    write_results<kHalves>(args_, group_, item, layout, softmax, out, stage());
  }

  template <int kHalves>
  __device__ void attend_to_codes(const WorkItem& item, const Layout<kHalves>& layout,
                                  Queries<Codes>& queries, Softmax& softmax,
                                  Accumulator (&out)[kSize / 8]) {
    using Attention = CodeAttention<kSize, kHalves>;
    Attention attention(args_, queries, softmax);
    const bool has_rows = layout.first_row < max(rows_of(args_, item), 1);
#pragma unroll 1
    for (int i = 0;; next_stage()) {
      const Stages stages(item);
      const int first_key = stages.code_key(item, i);
      const int keys = has_rows ? min(Stages::kCodeKeys, stages.boundary - first_key) : 0;
#pragma unroll 1
      for (int key = layout.key_group * Attention::kKeys; key < keys;
           key += layout.key_groups * Attention::kKeys) {
        const char* const tile = stage() + uint32_t(key) / kInt4Tokens * Int4Tile{kSize}.bytes();
        attention.add(args_, item, layout.first_row, first_key + key, tile,
                      key & (kInt4Tokens - Attention::kKeys));
        if (kHalves == 1 && Stages::kCodeKeys == kGroupWarps * Attention::kKeys) break;
      }
      if (++i >= stages.of_codes) break;
    }
    attention.rotate_back(out);
  }

  template <int kHalves>
  __device__ void attend_to_recent(const WorkItem& item, const Layout<kHalves>& layout,
                                   Softmax& softmax, Accumulator (&out)[kSize / 8]) {
    using Half = WarpProducts<Recent>;
    using Bfloat = WarpProducts<RecentTraits<kSize, __nv_bfloat16>>;
    constexpr Weights kForm = kHalves == 1 ? Weights::kStacked : Weights::kTwoProducts;
    const Queries<Recent> queries(args_, {args_, item, group_.kv_head, layout.first_row});
    const bool is_half = args_.dtype == Dtype::kHalf;
#pragma unroll 1
    for (int i = 0; i < Stages(item).of_recent; ++i) {
      const Stages stages(item);
      if (i || stages.of_codes) next_stage();
      const int first_key = stages.recent_key(i);
      const int keys = min(Stages::kRecentKeys, item.end - first_key);
#pragma unroll 1
      for (int key = layout.key_group * Half::kKeys; key < keys;
           key += layout.key_groups * Half::kKeys) {
        const uint32_t rows = shared_address(stage()) + key * kLineBytes;
        Accumulator scores[2 * Half::kTiles] = {};
        is_half ? Half::template score<kHalves>(scores, queries, rows)
                : Bfloat::template score<kHalves>(scores, queries, rows);
        softmax.update<Recent, kHalves>(scores, nullptr, args_, item, layout.first_row,
                                        first_key + key,
                                        [&](const auto& by) { scale_rows(out, by); });
        is_half ? Half::template add_values<kForm, Layout<kHalves>>(out, scores, rows)
                : Bfloat::template add_values<kForm, Layout<kHalves>>(out, scores, rows);
      }
    }
    if constexpr (kHalves == 1) {
#pragma unroll
      for (Accumulator& each : out) each.at[0] += each.at[2], each.at[1] += each.at[3];
    }
  }

  const AttentionArgs& args_;
  const Int4Group<kSize> group_;
  const int count_;
  Int4Stream<kSize> stream_;
  int buffer_ = 1;  // This buffer holds the current stage.
};

// As in `attend_paged`, the plan and the tables are read before the wait for the previous kernel.
template <int kSize>
__global__ void __launch_bounds__(kWarpgroup, 2)
    attend_int4(const __grid_constant__ AttentionArgs args,
                const __grid_constant__ RecentCache recent) {
  const auto [partition, kv_head] = divide(blockIdx.x, args.kv_heads);
  const Int4Group<kSize> group{int(kv_head)};
  const WorkItem& first = args.plan.items[partition];
  if (!first.tokens) {
    // The combine kernel assumes that this kernel does not end before the previous one.
    if (partition == 0) pdl_wait();
    pdl_launch_dependents();
  }
  // An idle partition warms the instruction cache (see `empty_item`). Half of its thread blocks run
  // the code for tiles, and half that for recent tokens.
  const auto or_empty = [](const WorkItem& item) {
    WorkItem empty = {};
    empty.end = 1, empty.boundary = blockIdx.x % 2;
    return item.tokens ? item : empty;
  };
  const int count = 1 + first.stop - first.next;
#pragma unroll 1
  for (int done = 0; done < count; done += kItemsAtOnce) {
    const int some = load_items(args, group, first, done, count, or_empty);
    Int4Attention<kSize>(args, recent, group, some).run();
  }
}

}  // namespace kvslice
