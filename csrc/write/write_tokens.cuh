// This kernel writes token by token. It serves every layout, and is a plain copy for the flash one.
#pragma once

#include <type_traits>

#include "formats/codec.cuh"

namespace kvslice {

// These are one thread's N adjacent elements of one token's keys or values.
template <class Codec, int N>
struct ThreadElements {
  using In = typename Codec::In;
  using Raw = std::conditional_t<N == 1, Pack<In, 1>, Words<N == 1 ? 4 : N * sizeof(In)>>;

  uint32_t head, dim;
  bool exists;
  Raw raw;
  float scale;

  __device__ ThreadElements(uint32_t column, const Divider& threads_per_head, int heads) {
    const Division split = divide(column, threads_per_head);
    head = split.quotient;
    dim = split.remainder * N;
    exists = head < heads;
  }

  __device__ const In* source(const Side& side, uint32_t token) const {
    return address<const In>(side.rows, token, head, dim);
  }

  __device__ void read(const Side& side, uint32_t token) {
    if (!exists) return;
    raw = bit_cast<Raw>(load<N>(source(side, token)));
    scale = Codec::scale(side.scale, head);
  }

  __device__ void write(const Side& side, Division slot, CacheFormat format) const {
    if (!exists) return;
    store(address<typename Codec::Out>(side.cache, slot, head, dim),
          Codec::encode(bit_cast<Pack<In, N>>(raw), scale, format));
  }
};

// A thread moves kKey elements of the keys and kValue of the values. Its three loads do not depend
// on each other, so a small write costs one memory latency.
template <class Codec, int kKey, int kValue>
__global__ void write_tokens(const Write write, const TokenGrid grid, const Divider key_threads,
                             const Divider value_threads, const bool prefetches) {
  const auto [token, column] = grid.locate();
  ThreadElements<Codec, kKey> key(column, key_threads, write.heads);
  ThreadElements<Codec, kValue> value(column, value_threads, write.heads);
  if (prefetches && token < grid.tokens) {
    if (key.exists) prefetch(key.source(write.key, token));
    if (value.exists) prefetch(value.source(write.value, token));
    prefetch(address(write.slots, token));
  }
  pdl_wait();
  if (token >= grid.tokens) return;

  key.read(write.key, token);
  value.read(write.value, token);
  const int slot = checked(write.slots, entry(write.slots, token));
  if (slot < 0) return;
  const Division place = divide(slot, write.block_size);
  key.write(write.key, place, write.format);
  value.write(write.value, place, write.format);
}

}  // namespace kvslice
