// `WarpCodeProducts` multiplies one warp's 8 rows with its share of a stage's tiles, with mma.sync.
#pragma once

#include "attention/int4/softmax.cuh"

namespace kvslice {

template <int kSize>
class WarpCodeProducts {
 public:
  __device__ explicit WarpCodeProducts(CodeSoftmax<kSize>& softmax) : softmax_(softmax) {}

  // Attends to the stage's first `keys` keys, which are the request's from `first_key` on.
  template <class Layout>
  __device__ void add(const AttentionArgs& args, const WorkItem& item, const Layout& layout,
                      Int4Stage<kSize> stage, int first_key, int keys) {
#pragma unroll 1
    for (int key = layout.key_group * kKeys; key < keys; key += layout.key_groups * kKeys) {
      const int tile = uint32_t(key) / kInt4Tokens, row = key & (kInt4Tokens - kKeys);
      // Lane i addresses the first vector of key i.
      const uint32_t codes = stage.codes(tile) + row * Rows::kRowBytes + Rows::offset(lane(), 0);
      const float center = softmax_.template score_centers<1>(stage, tile);
      Pack<int, 4> products[kKeys / 8] = {};
      score(products, stage.codes(tile) + row * Rows::kRowBytes);
      Fragment weights[kKeys / kFragmentKeys];
      softmax_.weigh(weights, products, center, stage.scales(tile, row), args, item,
                     layout.first_row, first_key + key, [&](float by) { rescale(by); });
      add_values(weights, codes);
    }
  }

  __device__ void store_sums(Int4Stage<kSize> scratch) const {
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      softmax_.store_sums(scratch, softmax_.thread / kWarp, vector, sums_[vector]);
    }
    __syncwarp();
  }

 private:
  using Rows = CodeRows<kSize>;
  static constexpr int kVectors = kSize / kVectorBytes;
  // A warp takes this many keys at once. Long heads have half as many tiles in a stage as warps.
  static constexpr int kKeys = std::min(kInt4Tokens, Int4Stages<kSize>::kCodeKeys / kGroupWarps);

  __device__ uint32_t lane() const { return softmax_.lane; }

  __device__ void score(Pack<int, 4> (&products)[kKeys / 8], uint32_t codes) const {
    WarpProducts<CodeTraits<kSize>, Rows, kKeys / kMmaKeys>::each_key_fragment(
        codes, [&](int vector, int column, uint32_t first, uint32_t last) {
          mma_bytes(products[column], softmax_.query_bytes(vector), first, last);
        });
  }

  __device__ void rescale(float by) {
    const int row = lane() % 4 * 2;
    const Pack<float, 2> factors = {
        {__shfl_sync(kAllLanes, by, 4 * row), __shfl_sync(kAllLanes, by, 4 * row + 4)}};
#pragma unroll
    for (Accumulator& each : sums_) scale_columns(each, factors);
  }

  __device__ void add_values(const Fragment (&weights)[kKeys / kFragmentKeys], uint32_t codes) {
#pragma unroll
    for (int i = 0; i < kKeys / kFragmentKeys; ++i) {
#pragma unroll
      for (int vector = 0; vector < kVectors; ++vector) {
        Fragment values[2];
        load_value_codes(values,
                         Rows::right_of(codes, vector) + i * kFragmentKeys * Rows::kRowBytes);
        mma<__half>(sums_[vector], values[0], weights[i].at[0], weights[i].at[1]);
        mma<__half>(sums_[vector], values[1], weights[i].at[2], weights[i].at[3]);
      }
    }
  }

  CodeSoftmax<kSize>& softmax_;
  Accumulator sums_[kVectors] = {};
};

}  // namespace kvslice
