// This file chooses the fused write's vector width, and launches it.
#include "common/launch.cuh"
#include "write/rope_write.cuh"

namespace kvslice {
namespace {

constexpr int kElementBytes = 2;
// Up to this many tokens, the GPU has threads to spare, so fewer elements for each thread is
// faster.
constexpr int kMaxNarrowTokens = 32;

bool allows(const Rope& rope, const Write& write, int count) {
  const int size = write.key.head_size;
  const int cache_bytes = write.codec() == CodecKind::kCopy ? kElementBytes : 1;
  const auto fits = [&](const Side& side) {
    return is_vectorizable(side.rows, size, count, kElementBytes) &&
           (write.codec() == CodecKind::kCompact ||
            is_vectorizable(side.cache, count, cache_bytes));
  };
  const auto table = [&](const void* data) { return aligned(data, {}, count, kElementBytes); };
  return size % (2 * count) == 0 && size <= 2 * count * kWarp &&
         rope.rotary_dim % (2 * count) == 0 &&
         is_vectorizable(rope.query, size, count, kElementBytes) &&
         is_vectorizable(rope.out, size, count, rope.out_scale.data ? 1 : kElementBytes) &&
         fits(write.key) && fits(write.value) && table(rope.cos_sin) && table(rope.query_weight) &&
         table(rope.key_weight);
}

template <class T, bool kQuantizes, int kCompactSize, int N>
void launch_runs_of(const Rope& rope, const Write& write, cudaStream_t stream) {
  int lanes = 1;
  while (2 * N * lanes < write.key.head_size) lanes *= 2;
  launch_per_token<rope_write<T, N, kQuantizes, kCompactSize>>(
      rope.tokens, (rope.query_heads + 2 * write.heads) * lanes, stream, rope, write,
      Divider(lanes), Divider(rope.query_heads / write.heads));
}

template <class T, bool kQuantizes, int kCompactSize = 0>
void launch_best_width(const Rope& rope, const Write& write, cudaStream_t stream) {
  const bool narrow = allows(rope, write, 2), wide = allows(rope, write, 8);
  if constexpr (kCompactSize <= 4 * kWarp) {
    if (narrow && (!wide || rope.tokens <= kMaxNarrowTokens)) {
      return launch_runs_of<T, kQuantizes, kCompactSize, 2>(rope, write, stream);
    }
  }
  if (wide) return launch_runs_of<T, kQuantizes, kCompactSize, 8>(rope, write, stream);
  throw std::invalid_argument(
      "kvslice: query, key, value and the caches need dense, aligned heads. The head size and "
      "cos_sin_cache's width must be multiples of 16 up to 512, or multiples of 4 up to 128");
}

template <class T>
void launch_for(const Rope& rope, const Write& write, cudaStream_t stream) {
  if (write.codec() == CodecKind::kCompact) {
    return with_head_size(write.key.head_size, [&](auto size) {
      launch_best_width<T, false, size()>(rope, write, stream);
    });
  }
  rope.out_scale.data || write.codec() != CodecKind::kCopy
      ? launch_best_width<T, true>(rope, write, stream)
      : launch_best_width<T, false>(rope, write, stream);
}

}  // namespace

void launch_rope_write(const Rope& rope, const Write& write, cudaStream_t stream) {
  write.dtype == Dtype::kHalf ? launch_for<__half>(rope, write, stream)
                              : launch_for<__nv_bfloat16>(rope, write, stream);
}

}  // namespace kvslice
