// A consumer computes a wide item on keys that the ring holds as 16-bit floats.
#pragma once

#include "attention/queries.cuh"
#include "attention/wide/epilogue.cuh"

namespace kvslice {

// Writes a warp's queries to its rows of the query tile. `first_byte(i)` is the offset in their row
// of the first fragment's words 2i and 2i + 1. Each later fragment lies `kVectors` further on.
template <class R, int kVectors, int kDimBlocks, class FirstByte>
__device__ inline void store_queries(const Consumer& consumer,
                                     const Fragment (&fragments)[kDimBlocks],
                                     FirstByte first_byte) {
  const int row = thread_index() / kWarp * kWarpRows + lane_row();
#pragma unroll
  for (int second = 0; second < 2; ++second) {
    const uint32_t byte = first_byte(second);
    const uint32_t first = R::QueryTile::offset(row, byte / kVectorBytes) + byte % kVectorBytes;
#pragma unroll
    for (int i = 0; i < 2 * kDimBlocks; ++i) {
      const int dim_block = i / 2, half = i % 2;
      char* to = R::queries(consumer.number) + R::QueryTile::right_of(first, kVectors * dim_block);
      *reinterpret_cast<uint32_t*>(to + 8 * half * kLineBytes) =
          fragments[dim_block].at[2 * second + half];
    }
  }
  fence_for_wgmma();
  sync_at(kGroupBarrier + consumer.number, kWarpgroup);
}

// This gives `run_stages` the weights of 16-bit keys. `F` describes the cache that they came from.
template <class R, class F>
class FloatKeys {
 public:
  using Half = typename F::Half;
  using Products = Accumulator[R::kKeys / 8];
  // Only on a compact cache may a row maximum lag. `Softmax::exponentiate` gives the reason.
  static constexpr bool kGuessesMaxima = F::kIsCompact;

  __device__ FloatKeys(Consumer& consumer, Softmax& softmax, const Queries<F>& queries,
                       const Stages<R::kKeys>& stages)
      : consumer_(consumer),
        softmax_(softmax),
        stages_(stages),
        first_buffer_(consumer.key_buffers) {
    consumer.key_buffers += R::kKeyParts * stages.count;
    using Order = VectorOrder<F, kKeyRing>;
    store_queries<R, Order::place(2)>(consumer, queries.fragments, [](int second) {
      const uint32_t dimension = RowPointers<F>::dimension(0, second);
      return Order::place(dimension / 8) * kVectorBytes + dimension % 8 * sizeof(uint16_t);
    });
  }

  __device__ void prepare(int) const {}

  __device__ bool has_arrived(int stage) const {
    bool are_full = true;
#pragma unroll
    for (int part = 0; part < R::kKeyParts; ++part)
      are_full &= R::is_full(kKeyRing, buffer(stage, part));
    return are_full;
  }

  __device__ void await(int stage) const {
#pragma unroll
    for (int part = 0; part < R::kKeyParts; ++part) R::await_full(kKeyRing, buffer(stage, part));
  }

  __device__ void multiply(Products& products, int stage) const {
    constexpr int kPartVectors = R::kRowBytes / kVectorBytes / R::kKeyParts;
    const Operand queries = Operand::in<typename R::QueryTile>(R::queries(consumer_.number));
    begin_wgmma();
#pragma unroll
    for (int vector = 0; vector < R::kKeyParts * kPartVectors; vector += 2) {
      const Operand keys = Operand::in<typename R::KeyTile>(
          R::stage(kKeyRing, buffer(stage, vector / kPartVectors)));
      const Operand a = queries + R::QueryTile::right_of(0, vector),
                    b = keys + R::KeyTile::right_of(0, vector % kPartVectors);
      vector ? wgmma_transposed<Half, true>(products, a, b)
             : wgmma_transposed<Half, false>(products, a, b);
    }
    commit_wgmma();
  }

  __device__ void take(Products& products, int stage) const {
    fence_registers(products);
    if (!holds_scales()) release_keys(stage);
  }

  // On a compact cache, this computes the softmax weights in one pass, with the earlier stages' row
  // maxima and row scales. If `try_to_keep` finds them too large, `weigh` computes them again.
  struct Guess {
    Softmax& softmax;
    const float* const kv_scales;
    bool is_possible;
    float offsets[2], sums[2] = {};
    uint32_t largest = 0;

    __device__ Guess(const FloatKeys& keys, int stage)
        : softmax(keys.softmax_), kv_scales(keys.scales(stage) + 4 * lane_column()) {
      is_possible = softmax.are_unmasked(keys.stages_.key(stage), R::kKeys);
#pragma unroll
      for (int half = 0; half < 2; ++half)  // The exponent also divides by the row scale.
        offsets[half] = -softmax.states[half].row_max - __log2f(softmax.row_scales.of_row.at[half]);
    }

    template <int kFirstRun, int kStopRun>
    __device__ void weigh(Fragment* weights, const Products& scores) {
#pragma unroll
      for (int column = 2 * kFirstRun; column < 2 * kStopRun; ++column) {
        const auto four = load<4>(kv_scales + 16 * column);
        uint32_t* const words = weights[column / 2].at + column % 2 * 2;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float pair[2];
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const float score = scores[column].at[2 * half + i] * four.at[i];
            const float weight = power_of_two(fmaf(score, softmax.scales[half], offsets[half]));
            sums[half] += weight, pair[i] = weight * four.at[2 + i];
          }
          words[half] = pack_pair<__half>(pair[0], pair[1]);
        }
        largest = __vimax3_u16x2(largest, words[0], words[1]);
      }
    }

    __device__ bool try_to_keep() {
      bool is_in_range = true;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        // A large offset would have rounded the row scale's part of it.
        is_in_range &=
            fabsf(offsets[i]) < 256 && unpack_pair<__half>(largest).at[i] <= RowScales::kLargest;
        sums[i] *= softmax.row_scales.of_row.at[i];
      }
      return softmax.try_to_add(sums, is_in_range);
    }
  };

  template <class Rescale, class BeforeRounding>
  __device__ void weigh(WideWeights<R>& weights, Products& scores, int stage, Rescale rescale,
                        BeforeRounding before_rounding) const {
    softmax_.update<F>(scores, scales(stage), consumer_.args, consumer_.item(),
                       consumer_.first_row(), stages_.key(stage), rescale);
    fence_registers(scores);
    before_rounding();
#pragma unroll
    for (int i = 0; i < R::kKeys / kMmaKeys; ++i) weights[i] = rounded<Half>(scores + 2 * i);
  }

  __device__ void release(int stage) const {
    if (holds_scales()) __syncwarp(), release_keys(stage);
  }

 private:
  __device__ bool holds_scales() const { return R::kNeedsScalesHeld && consumer_.splits_keys; }

  __device__ const float* scales(int stage) const {
    return reinterpret_cast<const float*>(R::scales(buffer(stage, 0)));
  }

  __device__ void release_keys(int stage) const {
#pragma unroll
    for (int part = 0; part < R::kKeyParts; ++part)
      R::release(kKeyRing, buffer(stage, part), consumer_.stride());
  }

  __device__ uint32_t buffer(int stage, int part) const {
    return first_buffer_ + R::kKeyParts * stage + part;
  }

  const Consumer& consumer_;
  Softmax& softmax_;
  const Stages<R::kKeys> stages_;
  const uint32_t first_buffer_;
};

// Returns the factor of the item's scores, before the queries' conversion adds its own.
__device__ inline float score_scale(const AttentionArgs& args, int kv_head) {
  return args.scale * (scale_of(args.query_scale, kv_head) * scale_of(args.key_scale, kv_head));
}

template <class F>
__device__ inline void attend_wide(Consumer& consumer) {
  using R = Ring<F>;
  const AttentionArgs& args = consumer.args;
  const RowPointers<F> pointers(args, consumer.item(), consumer.kv_head, consumer.first_row());
  pdl_wait();
  Queries<F> queries(args, pointers);
  Softmax softmax(args, consumer.item(), score_scale(args, consumer.kv_head));
  queries.convert(args, softmax.scales);
  const Stages<R::kKeys> stages(consumer.item());
  FloatKeys<R, F> keys(consumer, softmax, queries, stages);
  WideOutput<F::kSize> out = {};
  run_stages<R>(consumer, keys, stages.count, out);
  if constexpr (F::kIsCompact) scale_rows(out, softmax.row_scales.of_row);
  write_results<R, F>(consumer, softmax, out);
}

}  // namespace kvslice
