// 16 tokens' rows in shared memory, and the ways in which they go into a paged cache.
//
// In that layout a token owns a few bytes of many 32-byte sectors, and a partly written sector is
// what memory handles worst. A group of 16 adjacent slots owns whole ones.
#pragma once

#include "formats/codec.cuh"

namespace kvslice {

constexpr int kGroupSlots = 16;
constexpr uint32_t kWholeGroup = (1 << kGroupSlots) - 1;
constexpr int kTilePieces = kWarp;  // Of each row, flattened over heads: one access of a warp.
constexpr int kTileThreads = 128;

template <class Out>
using TileMemory = Out[kGroupSlots][(kTilePieces + 1) * kPiece<Out>];  // Padded over the banks.

// A thread block's columns of the keys or of the values. Masks have a bit for each row. All
// threads of the block make the same calls.
template <class Codec, bool kIsValue>
struct Tile {
  using In = typename Codec::In;
  using Out = typename Codec::Out;
  static constexpr int x = kPiece<Out>;
  static constexpr int kSteps = kGroupSlots * kTilePieces / kTileThreads;
  // A key piece runs along a row, a value piece down a column.
  static constexpr int kPieceRows = kIsValue ? x : 1;
  static constexpr int kSectorRows = 2 * kPieceRows < kGroupSlots ? 2 * kPieceRows : kGroupSlots;

  const Write& write;
  const Side& side;
  const Divider& pieces_per_head;
  uint32_t first_piece;
  TileMemory<Out>& memory;

  // Lane i holds the token of row i.
  __device__ void read(uint32_t rows, uint32_t token) const {
    const uint32_t lane = threadIdx.x % kWarp, first_row = threadIdx.x / kWarp * kSteps;
    const auto [head, piece] = divide(first_piece + lane, pieces_per_head);
    const uint32_t mine = head < write.heads ? rows >> first_row : 0;
    const float scale = mine ? Codec::scale(side.scale, head) : 1;
    Words<x * sizeof(In)> source[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint32_t row_token = __shfl_sync(kAllLanes, token, first_row + step);
      if (mine >> step & 1) {
        source[step] = load_words<x>(address<const In>(side.rows, row_token, head, piece * x));
      }
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (mine >> step & 1) {
        store(&memory[first_row + step][lane * x],
              Codec::encode(bit_cast<Pack<In, x>>(source[step]), scale, write.encoding));
      }
    }
    __syncthreads();
  }

  // Where a column lies for a slot, or null past the last head.
  __device__ Out* place(Division slot, uint32_t column) const {
    const auto [head, piece] = divide(first_piece + column / x, pieces_per_head);
    return head < write.heads ? address<Out>(side.cache, slot, head, piece * x + column % x)
                              : nullptr;
  }

  // Row i goes to slot `first` + i, in whole sectors. Those that the rows fill only in part are
  // fetched first, so no other thread block may write to this group.
  __device__ void write_group(int first, uint32_t rows, uint32_t token) const {
    const uint32_t row = threadIdx.x * kPieceRows % kGroupSlots;
    const auto column = [](int step) {
      return (step * kTileThreads + threadIdx.x) * kPieceRows / kGroupSlots * (x / kPieceRows);
    };
    const auto among = [](uint32_t mask, uint32_t from, int count) {
      return mask >> from & ((1 << count) - 1);
    };
    const bool stores = among(rows, row / kSectorRows * kSectorRows, kSectorRows);
    const uint32_t gaps = among(~rows, row, kPieceRows);
    const Division slot = divide(first + row, write.block_size);

    Words<kPieceBytes> old[kSteps] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const Out* from = stores && gaps ? place(slot, column(step)) : nullptr;
      if (from) old[step] = load_words<x>(from);
    }
    read(rows, token);

    const auto keep = piece_of<Out>([&](int i) { return gaps >> i % kPieceRows & 1 ? -1 : 0; });
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Out* to = stores ? place(slot, column(step)) : nullptr;
      if (!to) continue;
      auto piece = kIsValue ? piece_of<Out>([&](int i) { return memory[row + i][column(step)]; })
                            : load_words<x>(&memory[row][column(step)]);
#pragma unroll
      for (int i = 0; i < kPiece<uint32_t>; ++i) {
        piece.at[i] = (piece.at[i] & ~keep.at[i]) | (old[step].at[i] & keep.at[i]);
      }
      store(reinterpret_cast<uint32_t*>(to), piece);
    }
    __syncthreads();
  }

  // Each row goes to a slot of its own, which lane i holds for row i. It touches no other bytes.
  __device__ void write_singly(uint32_t rows, uint32_t token, int slot) const {
    // A lane takes a key piece or a value element, and the warps share out the rows or the columns.
    constexpr int n = x / kPieceRows, kRows = kIsValue ? kGroupSlots : kSteps;
    constexpr int kColumns = kIsValue ? kTilePieces * x / kTileThreads : 1;
    const uint32_t first_row = kIsValue ? 0 : threadIdx.x / kWarp * kSteps;
    const auto column = [](int i) {
      return kIsValue ? i * kTileThreads + threadIdx.x : threadIdx.x % kWarp * x;
    };
    read(rows, token);

    const int64_t offset = slot_offset<Out>(side.cache, divide(slot, write.block_size));
    Out* in_first_slot[kColumns];
#pragma unroll
    for (int i = 0; i < kColumns; ++i) in_first_slot[i] = place({0, 0}, column(i));
#pragma unroll
    for (int step = 0; step < kRows; ++step) {
      const uint32_t row = first_row + step;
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
