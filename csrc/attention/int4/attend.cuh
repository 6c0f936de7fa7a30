// This mainloop runs narrow items on kvslice_int4. An item first reads its codes, then rotates its
// sums back, and then reads its recent tokens as a narrow item on a 16-bit cache does.
#pragma once

#include "attention/int4/warp_products.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "attention/int4/group_products.cuh"
#endif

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
      const Layout layout = layout_of(item);
      const RowPointers<Codes> pointers(args_, item, group_.kv_head, layout.first_row,
                                        kInt4WarpRows);
      if (i == 0 && item.tokens) pdl_wait();
      Queries<Codes> queries(args_, pointers);
      const ItemInputs inputs(args_, item, group_.kv_head);
      if (i == 0) stream_.fetch(0);
      next_stage();
      const float scale = inputs.publish(args_, group_.memory());
      Softmax softmax(args_, item, scale);
      Output out = {};
      if (Stages(item).of_codes) attend_to_codes(item, layout, queries, softmax, out);
      softmax.scales[0] = scale;
      if (Stages(item).of_recent) attend_to_recent(item, layout_of(item), softmax, out);
      write_results<1>(args_, group_, item, layout_of(item), softmax, out, stage());
    }
  }

 private:
  using Codes = CodeTraits<kSize>;
  using Recent = RecentTraits<kSize>;
  using Stages = Int4Stages<kSize>;

  // A warp holds whole heads, as the rotation needs, and ends with a 16-bit cache's accumulators.
  struct Results : Codes {
    static constexpr bool kIsQuantized = false, kIsRotated = false;
  };
  using Layout = WarpLayout<Results, 1>;
  using Output = typename Layout::Output;

  // Each part of an item computes this anew, because the mainloop has no registers to spare.
  __device__ Layout layout_of(const WorkItem& item) const {
    return Layout((item.tokens ? item.tokens : args_.shape.max_query_len) * args_.group.divisor);
  }

  // Waits for the next stage, and starts a copy into the buffer that all warps have finished with.
  __device__ void next_stage() {
    await_copies<0>();
    group_.sync();
    stream_.fetch(buffer_);
    buffer_ ^= 1;
  }

  __device__ char* stage() const { return group_.memory().stages[buffer_]; }

  __device__ void attend_to_codes(const WorkItem& item, const Layout& layout,
                                  Queries<Codes>& queries, Softmax& softmax, Output& out) {
    CodeSoftmax<kSize> code_softmax(args_, queries, softmax);
    sum_codes(item, layout, code_softmax);
    code_softmax.rotate_back(out, {stage()});
  }

  // If each warp has other rows, all of them need every key, and wgmma serves them together.
  __device__ void sum_codes(const WorkItem& item, const Layout& layout,
                            CodeSoftmax<kSize>& softmax) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if constexpr (kSuitsWgmma<kSize>) {
      if (layout.key_groups == 1) return sum_with(GroupCodeProducts(group_, softmax), item, layout);
    }
#endif
    sum_with(WarpCodeProducts(softmax), item, layout);
  }

  // Leaves the weighted sums of the values' codes in the last stage's buffer.
  template <class Products>
  __device__ void sum_with(Products products, const WorkItem& item, const Layout& layout) {
    const Stages stages(item);
    const int start = stages.code_key(item, 0);
#pragma unroll 1
    for (int key = start;; next_stage()) {
      products.add(args_, item, layout, {stage()}, key,
                   min(Stages::kCodeKeys, stages.boundary - key));
      key += Stages::kCodeKeys;
      if (key >= stages.boundary) key = item.begin;
      if (key == start) break;
    }
    group_.sync();
    products.store_sums({stage()});
  }

  __device__ void attend_to_recent(const WorkItem& item, const Layout& layout, Softmax& softmax,
                                   Output& out) {
    using Half = WarpProducts<Recent>;
    using Bfloat = WarpProducts<RecentTraits<kSize, __nv_bfloat16>>;
    const Queries<Recent> queries(args_,
                                  {args_, item, group_.kv_head, layout.first_row, kInt4WarpRows});
    const bool is_half = args_.dtype == Dtype::kHalf;
#pragma unroll 1
    for (int first = Stages(item).boundary; first < item.end; first += Stages::kRecentKeys) {
      if (first > item.begin) next_stage();
      const int keys = min(Stages::kRecentKeys, item.end - first);
#pragma unroll 1
      for (int key = layout.key_group * Half::kKeys; key < keys;
           key += layout.key_groups * Half::kKeys) {
        const uint32_t rows = shared_address(stage()) + key * kLineBytes;
        Accumulator scores[2 * Half::kTiles] = {};
        is_half ? Half::template score<1>(scores, queries, rows)
                : Bfloat::template score<1>(scores, queries, rows);
        softmax.update<Recent, 1>(scores, nullptr, args_, item, layout.first_row, first + key,
                                  [&](const auto& by) { scale_rows(out, by); });
        is_half ? Half::template add_values<Weights::kStacked, Layout>(out, scores, rows)
                : Bfloat::template add_values<Weights::kStacked, Layout>(out, scores, rows);
      }
    }
#pragma unroll
    for (Accumulator& each : out) each.at[0] += each.at[2], each.at[1] += each.at[3];
  }

  const AttentionArgs& args_;
  const Int4Group<kSize> group_;
  const int count_;
  Int4Stream<kSize> stream_;
  int buffer_ = 1;  // This buffer holds the current stage.
};

// Runs a partition's items.
template <int kSize>
__device__ __forceinline__ void run_int4_items(const AttentionArgs& args, const RecentCache& recent,
                                               Int4Group<kSize> group, const WorkItem& first) {
  // An idle partition warms the instruction cache (see `empty_item`). Half of its warpgroups run
  // the code for tiles, and half that for recent tokens.
  const auto or_empty = [&](const WorkItem& item) {
    WorkItem empty = {};
    empty.end = 1, empty.boundary = (blockIdx.x + group.number) % 2;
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
