// A tile holds 16 tokens' rows in shared memory, and writes them into a cache in the paged layout.
//
// In that layout a token owns a few bytes in each of many 32-byte sectors, and partial writes to a
// sector are slow. A group of 16 adjacent slots owns whole sectors.
#pragma once

#include "formats/codec.cuh"

namespace kvslice {

constexpr int kGroupSlots = 16;
constexpr uint32_t kWholeGroup = (1 << kGroupSlots) - 1;
// A tile has this many 16-byte vectors of each token, counted across heads. A warp loads them in
// one access.
constexpr int kTileVectors = kWarp;
constexpr int kTileThreads = 128;

// Each row is padded by one vector, to avoid bank conflicts.
template <class Out>
using TileMemory = Out[kGroupSlots][(kTileVectors + 1) * kPerVector<Out>];

// A tile covers one thread block's columns of the keys or of the values. A mask has one bit for
// each row. All threads of the block must make the same calls.
template <class Codec, bool kIsValue>
struct Tile {
  using In = typename Codec::In;
  using Out = typename Codec::Out;
  static constexpr int x = kPerVector<Out>;
  static constexpr int kPasses = kGroupSlots * kTileVectors / kTileThreads;
  // In the cache, a key's 16-byte vector runs along a row, and a value's runs down a column.
  static constexpr int kVectorRows = kIsValue ? x : 1;
  static constexpr int kSectorRows = 2 * kVectorRows < kGroupSlots ? 2 * kVectorRows : kGroupSlots;

  const Write& write;
  const Side& side;
  const Divider& vectors_per_head;
  uint32_t first_vector;
  TileMemory<Out>& memory;

  // Loads and encodes the rows in the mask `rows`. Lane i supplies the token of row i.
  __device__ void read(uint32_t rows, uint32_t token) const {
    const uint32_t lane = threadIdx.x % kWarp, first_row = threadIdx.x / kWarp * kPasses;
    const auto [head, vector] = divide(first_vector + lane, vectors_per_head);
    const uint32_t own_rows = head < write.heads ? rows >> first_row : 0;
    const float scale = own_rows ? Codec::scale(side.scale, head) : 1;
    Words<x * sizeof(In)> source[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint32_t row_token = __shfl_sync(kAllLanes, token, first_row + pass);
      if (own_rows >> pass & 1) {
        source[pass] = load_words<x>(address<const In>(side.rows, row_token, head, vector * x));
      }
    }
    // The reciprocal may call a subroutine, for which the passes have too few spare registers.
    const typename Codec::Divisor divisor = scale;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (own_rows >> pass & 1) {
        store(&memory[first_row + pass][lane * x],
              Codec::encode(bit_cast<Pack<In, x>>(source[pass]), divisor, write.format));
      }
    }
    __syncthreads();
  }

  // Returns the cache address of a column for a slot, or null if the column is past the last head.
  __device__ Out* place(Division slot, uint32_t column) const {
    const auto [head, vector] = divide(first_vector + column / x, vectors_per_head);
    return head < write.heads ? address<Out>(side.cache, slot, head, vector * x + column % x)
                              : nullptr;
  }

  // Writes row i to slot `first` + i, in whole sectors. A sector that the rows fill only in part is
  // read, modified and written, so no other thread block may write to this group of slots.
  __device__ void write_group(int first, uint32_t rows, uint32_t token) const {
    // Only a copy has the registers to keep these addresses from one group to the next.
    const uint32_t thread = std::is_same_v<In, Out> ? threadIdx.x : unhoisted_thread();
    const uint32_t row = thread * kVectorRows % kGroupSlots;
    const auto column = [&](int pass) {
      return (pass * kTileThreads + thread) * kVectorRows / kGroupSlots * (x / kVectorRows);
    };
    const auto bits_of = [](uint32_t mask, uint32_t from, int count) {
      return mask >> from & ((1 << count) - 1);
    };
    const bool stores = bits_of(rows, row / kSectorRows * kSectorRows, kSectorRows);
    const uint32_t gaps = bits_of(~rows, row, kVectorRows);
    const Division slot = divide(first + row, write.block_size);

    Words<kVectorBytes> old[kPasses] = {};
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const Out* from = stores && gaps ? place(slot, column(pass)) : nullptr;
      if (from) old[pass] = load_words<x>(from);
    }
    read(rows, token);

    const auto keep = make_vector<Out>([&](int i) { return gaps >> i % kVectorRows & 1 ? -1 : 0; });
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      Out* to = stores ? place(slot, column(pass)) : nullptr;
      if (!to) continue;
      auto vector = kIsValue
                        ? make_vector<Out>([&](int i) { return memory[row + i][column(pass)]; })
                        : load_words<x>(&memory[row][column(pass)]);
#pragma unroll
      for (int i = 0; i < kPerVector<uint32_t>; ++i) {
        vector.at[i] = (vector.at[i] & ~keep.at[i]) | (old[pass].at[i] & keep.at[i]);
      }
      store(reinterpret_cast<uint32_t*>(to), vector);
    }
    __syncthreads();
  }

  // Writes each row to its own slot, and touches no other bytes. Lane i supplies the slot of row i.
  __device__ void write_singly(uint32_t rows, uint32_t token, int slot) const {
    // A lane stores one vector of a key, or one element of a value. The warps divide the keys by
    // rows, and the values by columns.
    constexpr int n = x / kVectorRows, kRows = kIsValue ? kGroupSlots : kPasses;
    constexpr int kColumns = kIsValue ? kTileVectors * x / kTileThreads : 1;
    const uint32_t first_row = kIsValue ? 0 : threadIdx.x / kWarp * kPasses;
    const auto column = [](int i) {
      return kIsValue ? i * kTileThreads + threadIdx.x : threadIdx.x % kWarp * x;
    };
    read(rows, token);

    const int64_t offset = slot_offset<Out>(side.cache, divide(slot, write.block_size));
    Out* in_first_slot[kColumns];
#pragma unroll
    for (int i = 0; i < kColumns; ++i) in_first_slot[i] = place({0, 0}, column(i));
#pragma unroll
    for (int pass = 0; pass < kRows; ++pass) {
      const uint32_t row = first_row + pass;
      const int64_t row_offset = __shfl_sync(kAllLanes, offset, row);
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        if (in_first_slot[i] && rows >> row & 1) {
          store(in_first_slot[i] + row_offset, load<n>(&memory[row][column(i)]));
        }
      }
    }
  }
};

}  // namespace kvslice
