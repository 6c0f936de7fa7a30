// This kernel gathers slots of a kvslice_int4 cache, and dequantises them to 16 bits.
#include "common/launch.cuh"
#include "formats/int4.cuh"

namespace kvslice {
namespace {

// Returns a word's byte `i` as a float. Placed in the second byte of 2^15, it adds its own value.
__device__ float byte_of(uint32_t word, int i, float zero_point) {
  return bit_cast<float>(__byte_perm(word, 0x47000000, 0x7404 + i * 16)) - (0x1p15f + zero_point);
}

// A group of adjacent threads handles one head of one token, both its key and its value.
template <class T, int kSize>
__global__ void gather_int4(const Gather gather, const TokenGrid grid) {
  constexpr int kLanes = kSize / kInt4Run;
  constexpr Int4Tile kTile{kSize};
  const auto [token, column] = grid.locate();
  const uint32_t head = column / kLanes, dim = column % kLanes * kInt4Run;
  pdl_wait();
  const int64_t wanted = token < grid.tokens ? entry(gather.indices, token) : Gather::kZeros - 1;
  const bool is_skipped = wanted < Gather::kZeros;
  if (__all_sync(kAllLanes, is_skipped)) return;

  Words<kVectorBytes> codes = {}, high = {}, low = {};
  float key_scale = 0, value_scale = 0, step = 0;
  if (const int index = checked(gather.indices, wanted); index >= 0) {
    const Division slot = divide(index, gather.block_size);
    const uint32_t row = slot.remainder % kInt4Tokens;
    const auto* tile = reinterpret_cast<uint8_t*>(int4_tile<kSize>(gather.compact, slot, head));
    const auto* scales = reinterpret_cast<const __nv_bfloat16*>(tile + kTile.scales()) + row;
    codes = load_words<kInt4Run>(tile + row * kSize + dim);
    high = load_words<kInt4Run>(tile + kTile.center() + dim);
    low = load_words<kInt4Run>(tile + kTile.center_low() + dim);
    step = center_step(tile[kTile.center_low()]) * kInverseRoot<kSize>;
    key_scale = static_cast<float>(scales[0]) * kInverseRoot<kSize>;
    value_scale = static_cast<float>(scales[kInt4Tokens]) * kInverseRoot<kSize> * value_sign(row);
  }
  Int4Run key, value;
#pragma unroll
  for (int i = 0; i < kInt4Run; ++i) {
    const float center =
        256 * byte_of(high.at[i / 4], i % 4, kKeyZero) + byte_of(low.at[i / 4], i % 4, kKeyZero);
    key.at[i] = center * step + byte_of(codes.at[i / 4], i % 4, kKeyZero) * key_scale;
    value.at[i] =
        byte_of(codes.at[i / 4] & kValueMask * 0x01010101, i % 4, kValueZero) * value_scale;
  }
  const auto finish = [&, token = token](Int4Run& x, const Rows& rows) {
    hadamard<kLanes>(x);
    flip_signs<kInt4Run>(x.at, signs_from<0, kSize>(dim));
    Words<kInt4Run * sizeof(T)> words;
#pragma unroll
    for (int i = 0; i < kInt4Run; i += 2) words.at[i / 2] = pack_pair<T>(x.at[i], x.at[i + 1]);
    if (!is_skipped)
      store(reinterpret_cast<uint32_t*>(address<T>(rows, token, head, 0) + dim), words);
  };
  finish(key, gather.key.rows);
  finish(value, gather.value.rows);
}

template <class T>
void launch_for(const Gather& gather, cudaStream_t stream) {
  with_head_size(gather.compact.tile.head_size, [&](auto size) {
    launch_per_token<gather_int4<T, size()>>(gather.tokens, gather.heads * size() / kInt4Run,
                                             stream, gather);
  });
}

}  // namespace

void launch_int4_gather(const Gather& gather, cudaStream_t stream) {
  gather.dtype == Dtype::kHalf ? launch_for<__half>(gather, stream)
                               : launch_for<__nv_bfloat16>(gather, stream);
}

}  // namespace kvslice
