// `GroupCodeProducts` multiplies a warpgroup's 32 rows with every tile of a stage, with wgmma.
//
// Each warp has 8 of the rows in the scores and the softmax, but a quarter of the dimensions in the
// product with the values. So each value is unpacked only once, and the warps exchange their
// weights through shared memory.
#pragma once

#include "attention/int4/softmax.cuh"
#include "ptx/wgmma.cuh"

namespace kvslice {

template <int kSize>
class GroupCodeProducts {
 public:
  __device__ GroupCodeProducts(Int4Group<kSize> group, CodeSoftmax<kSize>& softmax)
      : group_(group), softmax_(softmax) {}

  // Attends to the stage's first `keys` keys, which are the request's from `first_key` on.
  template <class Layout>
  __device__ void add(const AttentionArgs& args, const WorkItem& item, const Layout& layout,
                      Int4Stage<kSize> stage, int first_key, int keys) {
    static_assert(kStageTiles<kSize> <= 4, "The four lanes of a row hold its centres' scores.");
    fence_for_wgmma();
    const float centers = softmax_.template score_centers<kStageTiles<kSize>>(stage, 0);
#pragma unroll 1
    for (int tile = 0; tile * kInt4Tokens < keys; ++tile) {
      Pack<int, 4> products[kInt4Tokens / 8];
      score(products, stage.codes(tile));
      Fragment weights[kFragments];
      float correction = 1;
      softmax_.weigh(weights, products, __shfl_sync(kAllLanes, centers, tile, 4),
                     stage.scales(tile, 0), args, item, layout.first_row,
                     first_key + tile * kInt4Tokens, [&](float by) { correction = by; });

      // All warps have finished with the previous tile's codes, so the weights can replace them.
      auto& memory = group_.memory();
      const uint32_t buffer = tile ? stage.codes(tile - 1) : shared_address(memory.weights);
      store_weights(buffer, weights);
      float* const corrections = memory.corrections[tile % 2];
      if (lane() % 4 == 0) corrections[softmax_.thread / 4] = correction;
      fence_for_wgmma();
      Values values;
      load_values(values, stage.codes(tile));
      if (any_at(kGroupBarrier + group_.number, kWarpgroup, correction != 1)) rescale(corrections);
      add_values(values, buffer);
    }
  }

  __device__ void store_sums(Int4Stage<kSize> scratch) const {
#pragma unroll
    for (int i = 0; i < kParts * kGroupWarps; ++i) {
      const int part = i / kGroupWarps, owner = i % kGroupWarps;
      softmax_.store_sums(scratch, owner, kGroupWarps * part + warp(), sums_[part][owner]);
    }
    group_.sync();
  }

 private:
  using Rows = CodeRows<kSize>;
  using Weights = Swizzled<kMaxInt4Rows>;
  static constexpr int kRuns = kInt4Tokens / kMmaKeys, kFragments = kInt4Tokens / kFragmentKeys;
  // One wgmma takes four vectors of the values, one from each warp.
  static constexpr int kParts = kSize / kVectorBytes / kGroupWarps;
  using Values = Fragment[kParts][kRuns];

  __device__ uint32_t lane() const { return softmax_.lane; }
  __device__ uint32_t warp() const { return softmax_.thread / kWarp; }

  __device__ void score(Pack<int, 4> (&products)[kInt4Tokens / 8], uint32_t codes) const {
    const Operand keys = Operand::in<Rows>(codes);
    begin_wgmma();
    wgmma_bytes<false>(products, softmax_.query_bytes(0), keys);
#pragma unroll
    for (int vector = 2; vector < kSize / kVectorBytes; vector += 2) {
      wgmma_bytes<true>(products, softmax_.query_bytes(vector), keys + Rows::right_of(0, vector));
    }
    commit_wgmma();
    await_wgmma<0>();
    fence_registers(products);
  }

  __device__ void store_weights(uint32_t buffer, const Fragment (&weights)[kFragments]) const {
    buffer += Weights::offset(kInt4WarpRows * warp() + lane() % 8, lane() / 8);
#pragma unroll
    for (int i = 0; i < kFragments; ++i)
      store_matrices(Weights::right_of(buffer, 4 * i), weights[i]);
  }

  __device__ void load_values(Values& values, uint32_t codes) const {
    codes += Rows::offset(lane(), warp());
#pragma unroll
    for (int i = 0; i < kParts * kFragments; ++i) {
      const int part = i / kFragments, key = i % kFragments * kFragmentKeys;
      load_value_codes(values[part] + key / kMmaKeys,
                       Rows::right_of(codes, kGroupWarps * part) + key * Rows::kRowBytes);
    }
  }

  __device__ void rescale(const float* corrections) {
#pragma unroll
    for (int owner = 0; owner < kGroupWarps; ++owner) {
      const auto factors = load<2>(corrections + kInt4WarpRows * owner + lane() % 4 * 2);
#pragma unroll
      for (auto& part : sums_) scale_columns(part[owner], factors);
    }
  }

  __device__ void add_values(Values& values, uint32_t weights) {
    const auto fence_operands = [&] {
#pragma unroll
      for (int i = 0; i < kParts; ++i) fence_registers(sums_[i]), fence_registers(values[i]);
    };
    fence_operands();
    begin_wgmma();
#pragma unroll
    for (int i = 0; i < kRuns * kParts; ++i) {
      const int run = i / kParts, part = i % kParts;
      wgmma_transposed(sums_[part], values[part][run],
                       Operand::in<Weights>(weights) + run * kMmaKeys * sizeof(__half));
    }
    commit_wgmma();
    await_wgmma<0>();
    fence_operands();
  }

  const Int4Group<kSize> group_;
  CodeSoftmax<kSize>& softmax_;
  Accumulator sums_[kParts][kGroupWarps] = {};  // Each holds the rows of one warp.
};

}  // namespace kvslice
