// These kernels write many tokens into the paged layout. A thread block takes a window of 16 tokens
// and one tile's columns.
//
// A run of tokens that fills a group of 16 slots is written whole, by the thread block in whose
// window it starts. The remaining, scattered tokens are written one by one or, if there is an
// index, group by group.
#pragma once

#include "write/tile.cuh"

namespace kvslice {

// Neither array is ever cleared. An entry of `token_in` counts only if that token's slot points
// back at it, and `leader_of` is read only for groups that this write has touched.
struct GroupIndex {
  int32_t* token_in;   // This has an entry for each slot.
  int32_t* leader_of;  // For each group of 16 slots, this names the token that writes it.
};

__global__ void index_groups(const Indices slots, const TokenGrid grid, const GroupIndex index) {
  const uint32_t token = grid.locate().quotient;
  pdl_wait();
  const int slot = token < grid.tokens ? checked(slots, entry(slots, token)) : -1;
  if (slot < 0) return;
  index.token_in[slot] = token;
  index.leader_of[slot / kGroupSlots] = token;  // Any of the group's tokens may win.
}

template <bool kIndexed, class Tile>
__device__ inline void write_window(const Tile& tile, uint32_t start, const GroupIndex& index) {
  const Write& write = tile.write;
  const uint32_t lane = threadIdx.x % kWarp, token = start + lane;
  const auto slot_of = [&](uint32_t t) { return t < write.tokens ? entry(write.slots, t) : -1; };

  // A group that reaches into the window lies within the 16 tokens before and after it.
  const int64_t wanted[] = {slot_of(token), slot_of(token - 1), slot_of(token - kGroupSlots)};
  const int slot = checked(write.slots, wanted[0]);
  const int64_t earlier = __shfl_up_sync(kAllLanes, wanted[2], 1);
  // Bit 16 + i is set if token `start` + i has the slot that follows the previous token's.
  const uint64_t follows = uint64_t{__ballot_sync(kAllLanes, wanted[0] == wanted[1] + 1)}
                               << kGroupSlots |
                           (__ballot_sync(kAllLanes, wanted[2] == earlier + 1) & kWholeGroup);
  const int offset = slot % kGroupSlots;
  const bool is_mine = lane < kGroupSlots && slot >= 0;
  const bool in_run =
      is_mine && (~follows >> (kGroupSlots + lane - offset + 1) & kWholeGroup >> 1) == 0;

  if (const uint32_t head = __ballot_sync(kAllLanes, in_run && offset == 0)) {
    const int at = __ffs(head) - 1;
    tile.write_group(__shfl_sync(kAllLanes, slot, at), kWholeGroup, token + at);
  }
  const bool is_scattered = is_mine && !in_run;
  if constexpr (kIndexed) {
    const bool leads = is_scattered && index.leader_of[slot / kGroupSlots] == token;
    for (uint32_t leaders = __ballot_sync(kAllLanes, leads); leaders; leaders &= leaders - 1) {
      const int first = __shfl_sync(kAllLanes, slot - offset, __ffs(leaders) - 1);
      const uint32_t member = index.token_in[first + lane % kGroupSlots];
      const uint32_t rows = __ballot_sync(kAllLanes, slot_of(member) == first + lane % kGroupSlots);
      tile.write_group(first, rows & kWholeGroup, member);
    }
  } else if (const uint32_t scattered = __ballot_sync(kAllLanes, is_scattered)) {
    tile.write_singly(scattered, token, slot);
  }
}

// This describes how the keys' or the values' rows are cut into tiles.
struct Tiling {
  Divider vectors_per_head;
  uint32_t tiles;
};

// This is the highest occupancy that leaves each thread enough registers for its loads in flight.
template <class Codec, bool kIndexed>
constexpr int resident_blocks() {
  constexpr int kShrinkage = sizeof(typename Codec::In) / sizeof(typename Codec::Out);
#if __CUDA_ARCH__ >= 1000
  if (kIndexed && kShrinkage == 2) return 5;
#endif
  return kShrinkage == 4 ? 4 : kIndexed ? 6 : 8;
}

template <class Codec, bool kIndexed>
__global__ void __launch_bounds__(kTileThreads, resident_blocks<Codec, kIndexed>())
    write_tiles(const Write write, const Tiling keys, const Tiling values, const Divider tiles,
                const GroupIndex index) {
  __shared__ alignas(kVectorBytes) TileMemory<typename Codec::Out> memory;
  const auto [window, column] = divide(blockIdx.x, tiles);
  pdl_wait();
  if (column < keys.tiles) {
    const Tile<Codec, false> tile{write, write.key, keys.vectors_per_head, column * kTileVectors,
                                  memory};
    write_window<kIndexed>(tile, window * kGroupSlots, index);
  } else {
    const Tile<Codec, true> tile{write, write.value, values.vectors_per_head,
                                 (column - keys.tiles) * kTileVectors, memory};
    write_window<kIndexed>(tile, window * kGroupSlots, index);
  }
}

}  // namespace kvslice
