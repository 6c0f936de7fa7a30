// The compact write in reverse: chosen slots of a compact cache as 16-bit keys and values.
#include "common/launch.cuh"
#include "formats/compact.cuh"

namespace kvslice {
namespace {

constexpr int kRun = kPiece<uint16_t>;

template <class T>
__device__ void store_runs(T* to, int head_size, const Pack<float, 2 * kRun>& x) {
#pragma unroll
  for (int run = 0; run < 2; ++run) {
    Words<kPieceBytes> words;
#pragma unroll
    for (int i = 0; i < kRun; i += 2) {
      words.at[i / 2] = pack_pair<T>(x.at[run * kRun + i], x.at[run * kRun + i + 1]);
    }
    store(reinterpret_cast<uint32_t*>(to + run * head_size / 2), words);
  }
}

// Each head of a token gets some adjacent threads, for its key and its value.
template <class T, int kSize>
__global__ void widen_slots(const Widen widen, const TokenGrid grid) {
  using Vector = CompactVector<kSize, kRun>;
  const auto [token, column] = grid.locate();
  const uint32_t head = column / Vector::kLanes, dim = column % Vector::kLanes * kRun;
  pdl_wait();
  const int64_t wanted = token < grid.tokens ? entry(widen.slots, token) : Widen::kZeros - 1;
  const bool is_skipped = wanted < Widen::kZeros;
  if (__all_sync(kAllLanes, is_skipped)) return;

  const int slot = checked(widen.slots, wanted);
  const Vector keys(widen.cache, slot, widen.block_size, head, false);
  const Vector values(widen.cache, slot, widen.block_size, head, true);
  const typename Vector::Fetched fetched[] = {keys.fetch(), values.fetch()};
  const auto key = keys.decode(fetched[0]), value = values.decode(fetched[1]);
  if (is_skipped) return;
  store_runs(address<T>(widen.key, token, head, 0) + dim, kSize, key);
  store_runs(address<T>(widen.value, token, head, 0) + dim, kSize, value);
}

template <class T>
void launch_for(const Widen& widen, cudaStream_t stream) {
  with_head_size(widen.cache.tile.head_size, [&](auto size) {
    launch_per_token<widen_slots<T, size()>>(widen.tokens, widen.heads * size() / (2 * kRun),
                                             stream, widen);
  });
}

}  // namespace

void launch_widen(const Widen& widen, cudaStream_t stream) {
  widen.dtype == Dtype::kHalf ? launch_for<__half>(widen, stream)
                              : launch_for<__nv_bfloat16>(widen, stream);
}

}  // namespace kvslice
