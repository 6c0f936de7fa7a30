// A consumer computes a wide item on kvslice_int4. As a narrow item does, it first reads the codes,
// then rotates its sums back, and then reads the keys that are held in 16 bits.
//
// The keys' bytes enter integer wgmma as they are, which runs at twice the rate of 16 bits. For
// that product the query is rounded to 8 bits, which adds about an eighth of the keys' own error. A
// centre can be far larger than the keys' spread around it, so its product takes a 16-bit query.
#pragma once

#include "attention/int4/wide_stages.cuh"
#include "attention/wide/consumer.cuh"

namespace kvslice {

// This gives `run_stages` the weights of the codes. They include the values' scales, so they need
// the range of bfloat16.
template <int kSize>
class CodeKeys {
 public:
  using F = CodeTraits<kSize>;
  using R = Ring<F>;
  using Half = __nv_bfloat16;
  using Products = Pack<int, 4>[R::kKeys / 8];
  static constexpr bool kGuessesMaxima = true;

  // Each row of the query tile gets its high bytes, and then its low bytes.
  __device__ CodeKeys(Consumer& consumer, Softmax& softmax, const Queries<F>& queries, int count)
      : consumer_(consumer),
        softmax_(softmax),
        first_buffer_(consumer.key_buffers),
        first_key_(consumer.item().begin),
        count_(count) {
    consumer.key_buffers += Buffers::count(count);
    store_queries<R, 1>(consumer, queries.fragments,
                        [](int is_low) { return is_low * kSize + 4 * lane_column(); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int sum = 0;
#pragma unroll
      for (const Fragment& each : queries.fragments)
        sum = __dp4a(static_cast<int>(each.at[half]), 0x01010101, sum);
      for (int delta : {1, 2}) sum += __shfl_xor_sync(kAllLanes, sum, delta);
      high_zero_points_[half] = sum * -kKeyZero, zero_points_[half] = queries.zero_points[half];
    }
  }

  // Brings the products with the stage's centres into the first element of `centers_`.
  __device__ void prepare(int stage) {
    const int in_group = uint32_t(stage) % Buffers::kGroupStages;
    if (__builtin_expect(in_group < consumer_.stride(), 0)) {
      const uint32_t centers = buffer(stage) - in_group - 1;
      R::await_full(kKeyRing, centers);
      score_centers(R::stage(kKeyRing, centers));
      __syncwarp();  // The epilogue reuses the warp's rows of the query tile.
      // If the group has only one stage, the other consumer may not come for these centres.
      const bool is_alone = in_group == 0 && stage + 1 == count_;
      R::release(kKeyRing, centers, is_alone ? consumer_.stride() : 1);
    } else if (in_group % (4 / Buffers::kTiles) < consumer_.stride()) {
#pragma unroll
      for (int i = 1; i < Buffers::kGroupTiles / 4; ++i) centers_[i - 1] = centers_[i];
    }
  }

  __device__ bool has_arrived(int stage) const { return R::is_full(kKeyRing, buffer(stage)); }
  __device__ void await(int stage) const { R::await_full(kKeyRing, buffer(stage)); }

  __device__ void multiply(Products& products, int stage) const {
    const Operand queries = Operand::in<typename R::QueryTile>(R::queries(consumer_.number));
    const Operand keys = Operand::in<Rows>(R::stage(kKeyRing, buffer(stage)));
    begin_wgmma();
    wgmma_bytes<false>(products, queries, keys);
#pragma unroll
    for (int vector = 2; vector < F::kHeadVectors; vector += 2) {
      wgmma_bytes<true>(products, queries + R::QueryTile::right_of(0, vector),
                        keys + Rows::right_of(0, vector));
    }
    commit_wgmma();
  }

  __device__ void take(Products& products, int stage) {
    fence_registers(products);
#pragma unroll
    for (int i = 0; i < 2 * Buffers::kTiles; ++i) {
      const int tile = stage * Buffers::kTiles + i / 2;
      stage_centers_[i / 2][i % 2] = __shfl_sync(kAllLanes, centers_[0].at[i % 2], tile, 4);
    }
  }

  // This computes the softmax weights in one pass, with the earlier stages' row maxima. If
  // `try_to_keep` finds them too large, `weigh` computes them again.
  struct Guess {
    const CodeKeys& keys;
    const int stage;
    const bool is_possible = keys.softmax_.are_unmasked(keys.first_key(stage), R::kKeys);
    float sums[2] = {};

    __device__ Guess(const CodeKeys& keys, int stage) : keys(keys), stage(stage) {}

    template <int kFirstRun, int kStopRun>
    __device__ void weigh(Fragment* weights, const Products& products) {
      const Softmax& softmax = keys.softmax_;
      Fragment key_scales, value_scales;
#pragma unroll
      for (int column = 2 * kFirstRun; column < 2 * kStopRun; ++column) {
        if (column % 4 == 0) {
          key_scales = keys.scales_of(stage, column, /*is_value=*/false);
          value_scales = keys.scales_of(stage, column, /*is_value=*/true);
        }
        const auto key_scale = unpack_pair<__nv_bfloat16>(key_scales.at[column % 4]);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const float scale = softmax.scales[half],
                      zero_point = keys.high_zero_points_[half] * scale;
          const float offset = keys.center(column, half) * scale - softmax.states[half].row_max;
          float pair[2];
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const float centered = products[column].at[2 * half + i] * scale + zero_point;
            sums[half] += pair[i] = power_of_two(centered * key_scale.at[i] + offset);
          }
          store_pair(weights, column, half, pair, value_scales);
        }
      }
    }

    __device__ bool try_to_keep() { return keys.softmax_.try_to_add(sums); }
  };

  template <class Rescale, class BeforeRounding>
  __device__ void weigh(WideWeights<R>& weights, const Products& products, int stage,
                        Rescale rescale, BeforeRounding) const {
    Accumulator scores[R::kKeys / 8];
    Fragment scales;
#pragma unroll
    for (int column = 0; column < R::kKeys / 8; ++column) {
      if (column % 4 == 0) scales = scales_of(stage, column, /*is_value=*/false);
      const auto scale = unpack_pair<__nv_bfloat16>(scales.at[column % 4]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        // The compiler must not keep these conversions from `Guess`, for lack of registers.
        float product;
        asm volatile("cvt.rn.f32.s32 %0, %1;" : "=f"(product) : "r"(products[column].at[i]));
        scores[column].at[i] =
            (product + high_zero_points_[i / 2]) * scale.at[i % 2] + center(column, i / 2);
      }
    }
    softmax_.exponentiate<F, 2>(scores, consumer_.args, consumer_.item(), consumer_.first_row(),
                                first_key(stage), rescale);
#pragma unroll
    for (int column = 0; column < R::kKeys / 8; ++column) {
      if (column % 4 == 0) scales = scales_of(stage, column, /*is_value=*/true);
#pragma unroll
      for (int half = 0; half < 2; ++half)
        store_pair(weights, column, half, scores[column].at + 2 * half, scales);
    }
  }

  __device__ void release(int stage) const {
    R::release(kKeyRing, buffer(stage), consumer_.stride());
  }

 private:
  using Rows = typename R::KeyTile;
  using Buffers = CodeBuffers<kSize>;

  __device__ uint32_t buffer(int stage) const { return first_buffer_ + Buffers::of_stage(stage); }

  __device__ int first_key(int stage) const { return first_key_ + stage * R::kKeys; }
  __device__ float center(int column, int half) const {
    return stage_centers_[8 * column / kInt4Tokens][half];
  }

  // Word i of the result has the scales of keys 8 * (`column` + i) + 2t and the next.
  __device__ Fragment scales_of(int stage, int column, bool is_value) const {
    const int tile = column / 8, vector = (2 * tile + is_value) * 8 + column % 8;
    // All 8 rows of a matrix are the same.
    return load_matrices<false>(shared_address(R::scales(buffer(stage))) +
                                (threadIdx.x % kWarp / 8 + vector) * kVectorBytes);
  }

  // Rounds two weights, and multiplies them by their values' scales.
  __device__ static void store_pair(Fragment* weights, int column, int half, const float* pair,
                                    const Fragment& scales) {
    weights[column / 2].at[column % 2 * 2 + half] = bit_cast<uint32_t>(__hmul2(
        __floats2bfloat162_rn(pair[0], pair[1]), bit_cast<__nv_bfloat162>(scales.at[column % 4])));
  }

  // Rows 2i and 2i + 1 of `bytes` hold the high and the low bytes of centre i.
  __device__ void score_centers(const char* bytes) {
    constexpr int kColumns = Buffers::kGroupTiles / 4;
    const uint32_t lane = thread_index() % kWarp;
    const uint32_t queries =
        shared_address(R::queries(consumer_.number)) +
        R::QueryTile::offset(thread_index() / kWarp * kWarpRows + lane % 16, lane / 16);
    const uint32_t centers =
        shared_address(bytes) + Rows::offset(lane % 8 + lane / 16 * 8, lane / 8 % 2);
    Pack<int, 4> high[kColumns] = {}, low[kColumns] = {};
#pragma unroll 2
    for (int vector = 0; vector < F::kHeadVectors; vector += 2) {
      const Fragment a = load_matrices<false>(R::QueryTile::right_of(queries, vector));
      const Fragment b =
          load_matrices<false>(R::QueryTile::right_of(queries, F::kHeadVectors + vector));
#pragma unroll
      for (int column = 0; column < kColumns; column += 2) {
        const Fragment c =
            load_matrices<false>(Rows::right_of(centers, vector) + 8 * column * Rows::kRowBytes);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          mma_bytes(high[column + i], a, c.at[2 * i], c.at[2 * i + 1]);
          mma_bytes(low[column + i], b, c.at[2 * i], c.at[2 * i + 1]);
        }
      }
    }
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      const float step =
          center_step(uint8_t(bytes[Rows::offset(8 * column + lane % 4 * 2 + 1, 0)]));
      const auto joined = [&](int i) -> float {
        return int(256u * high[column].at[i] + low[column].at[i] + zero_points_[i / 2]);
      };
#pragma unroll
      for (int half = 0; half < 2; ++half)
        centers_[column].at[half] = (joined(2 * half) + joined(2 * half + 1) * (1.f / 256)) * step;
    }
  }

  const Consumer& consumer_;
  Softmax& softmax_;
  const uint32_t first_buffer_;
  const int first_key_, count_;
  // These centre the products of the high bytes alone, and of the whole 16-bit query.
  float high_zero_points_[2];
  int zero_points_[2];
  // An element holds the products of rows g and g + 8 with four centres, one in each lane t. The
  // first includes the current stage's.
  Pack<float, 2> centers_[Buffers::kGroupTiles / 4] = {};
  float stage_centers_[Buffers::kTiles][2];
};

// Turns sums of the values' levels into sums of values.
template <int kSize>
__device__ inline void rotate_codes_back(WideOutput<kSize>& out) {
  WideRow<kSize> rows[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    rows[half] = row_of<CodeTraits<kSize>>(out, half);
    rotate_back<kSize>(rows[half], kInverseRoot<kSize> / kCodeUnit);
  }
#pragma unroll
  for (int i = 0; i < kSize / 2; ++i) out[i / 4].at[i % 4] = rows[i / 2 % 2].at[i / 4 * 2 + i % 2];
}

template <class Half, int kSize>
__device__ __forceinline__ void attend_wide_int4(Consumer& consumer) {
  using F = CodeTraits<kSize>;
  using R = Ring<F>;
  const AttentionArgs& args = consumer.args;
  const WorkItem& item = consumer.item();
  const int boundary = boundary_of(item), end = item.end;
  const RowPointers<F> pointers(args, item, consumer.kv_head, consumer.first_row());
  pdl_wait();
  const float scale = score_scale(args, consumer.kv_head);
  consumer.items.set_keys(item.begin, boundary);
  Softmax softmax(args, item, scale);
  WideOutput<kSize> out = {};
  if (item.begin < boundary) {
    Queries<F> queries(args, pointers);
    queries.template convert<2, QueryForm::kHighByte>(args, softmax.scales);
    const int count = CodeBuffers<kSize>::stages(boundary - item.begin);
    CodeKeys<kSize> keys(consumer, softmax, queries, count);
    run_stages<R>(consumer, keys, count, out);
    rotate_codes_back<kSize>(out);
  }
  if (boundary < end) {
    consumer.items.set_keys(boundary, end);
    softmax.start_keys(args, item, score_scale(args, consumer.kv_head));
    using Recent = RecentTraits<kSize, Half>;
    const Queries<Recent> queries(args, {args, item, consumer.kv_head, consumer.first_row()});
    const Stages<R::kKeys> stages(boundary, end);
    FloatKeys<R, Recent> keys(consumer, softmax, queries, stages);
    run_stages<R, /*kContinues=*/true>(consumer, keys, stages.count, out);
  }
  write_results<R, RecentTraits<kSize>>(consumer, softmax, out);
}

}  // namespace kvslice
