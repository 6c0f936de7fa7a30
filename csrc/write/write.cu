// This file chooses the write's kernel and grid. No choice depends on the values of the slots.
#include "common/launch.cuh"
#include "write/write_tiles.cuh"
#include "write/write_tokens.cuh"

namespace kvslice {
namespace {

// These thresholds count a call's value elements, and were measured on an H200. A small write takes
// as long as its slowest thread, so fp8 threads take more elements only in larger writes.
constexpr int64_t kMaxScalarFp8 = 1 << 13;
constexpr int64_t kMinWidestFp8 = 1 << 19;
// Only writes up to this size prefetch. A larger one has too many thread blocks to start while the
// previous kernel is still running.
constexpr int64_t kMaxPrefetched = 1 << 20;
// Tiles are up to four times as fast for adjacent slots, and a little slower for scattered ones.
constexpr int64_t kMinTiled = 1 << 18;
constexpr int kMinTiledTokens = 384;
// Building the index takes a microsecond, and gains nothing for runs of adjacent slots.
constexpr int64_t kMinIndexed = 1 << 23;

int64_t value_elements(const Write& write) {
  return int64_t{write.tokens} * write.heads * write.value.head_size;
}

template <class Visit>
auto with_codec(const Write& write, Visit visit) {
  if (write.codec() == CodecKind::kCopy) {
    return write.dtype == Dtype::kFloat ? visit(Copy<uint32_t>{}) : visit(Copy<uint16_t>{});
  }
  if (write.dtype == Dtype::kHalf) return visit(Quantize<__half>{});
  if (write.dtype == Dtype::kBfloat16) return visit(Quantize<__nv_bfloat16>{});
  return visit(Quantize<float>{});
}

template <class Codec>
bool suits_tiles(const Write& write) {
  constexpr int in = sizeof(typename Codec::In), out = sizeof(typename Codec::Out);
  constexpr int x = kVectorBytes / out;
  const Cache& values = write.value.cache;
  return value_elements(write) >= kMinTiled && write.tokens >= kMinTiledTokens &&
         write.block_size.divisor % kGroupSlots == 0 && is_vectorizable(write.key, x, in, out) &&
         is_vectorizable(write.value.rows, write.value.head_size, x, in) && values.slot_lo == 1 &&
         aligned(values.data, {values.block, values.head, values.dim_lo, values.slot_hi}, x, out);
}

template <class Codec, bool kIndexed>
void launch_tiles(const Write& write, const GroupIndex& index, cudaStream_t stream) {
  const auto tiling = [&](const Side& side) {
    const int vectors = side.head_size / kPerVector<typename Codec::Out>;
    return Tiling{Divider(vectors),
                  static_cast<uint32_t>(ceil_div(write.heads * vectors, kTileVectors))};
  };
  const Tiling keys = tiling(write.key), values = tiling(write.value);
  const uint32_t tiles = keys.tiles + values.tiles;
  launch<write_tiles<Codec, kIndexed>>(ceil_div(write.tokens, kGroupSlots) * tiles, kTileThreads,
                                       stream, write, keys, values, Divider(tiles), index);
}

template <class Codec, int kKey, int kValue>
void launch_widths(const Write& write, cudaStream_t stream) {
  const int key_threads = write.key.head_size / kKey,
            value_threads = write.value.head_size / kValue;
  launch_per_token<write_tokens<Codec, kKey, kValue>>(
      write.tokens, write.heads * std::max(key_threads, value_threads), stream, write,
      Divider(key_threads), Divider(value_threads),
      kValue > 1 && value_elements(write) <= kMaxPrefetched);
}

template <class Codec>
void launch_tokens(const Write& write, cudaStream_t stream) {
  constexpr int in = sizeof(typename Codec::In), out = sizeof(typename Codec::Out);
  // These two widths differ only for fp8, whose output is narrower than its input.
  constexpr int widest = kVectorBytes / out, wide = kVectorBytes / in;
  const auto allows = [](const Side& side, int count) {
    return is_vectorizable(side, count, in, out);
  };
  if (value_elements(write) >= kMinWidestFp8 && allows(write.key, widest) &&
      allows(write.value, widest)) {
    return launch_widths<Codec, widest, widest>(write, stream);
  }
  if (!allows(write.key, wide) || (in != out && value_elements(write) <= kMaxScalarFp8))
    return launch_widths<Codec, 1, 1>(write, stream);
  if (!allows(write.value, wide)) return launch_widths<Codec, wide, 1>(write, stream);
  launch_widths<Codec, wide, wide>(write, stream);
}

}  // namespace

// An index is worth building only if scattered tokens would often fall in the same group of slots.
int64_t write_scratch(const Write& write) {
  const int64_t groups = write.slots.limit / kGroupSlots;
  const bool indexed =
      value_elements(write) >= kMinIndexed && write.tokens >= groups &&
      with_codec(write, [&](auto codec) { return suits_tiles<decltype(codec)>(write); });
  return indexed ? write.slots.limit + groups : 0;
}

void launch_write(const Write& write, int32_t* scratch, cudaStream_t stream) {
  with_codec(write, [&](auto codec) {
    using Codec = decltype(codec);
    if (scratch) {
      const GroupIndex index{scratch, scratch + write.slots.limit};
      launch_per_token<index_groups>(write.tokens, 1, stream, write.slots, index);
      launch_tiles<Codec, true>(write, index, stream);
    } else if (suits_tiles<Codec>(write)) {
      launch_tiles<Codec, false>(write, {}, stream);
    } else {
      launch_tokens<Codec>(write, stream);
    }
  });
}

}  // namespace kvslice
