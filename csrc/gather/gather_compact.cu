// This kernel gathers slots of a compact cache, and dequantises them to 16-bit keys and values.
#include "common/launch.cuh"
#include "formats/compact.cuh"

namespace kvslice {
namespace {

constexpr int kRun = kPerVector<uint16_t>;

template <class T>
__device__ void store_runs(T* to, int head_size, const Pack<float, 2 * kRun>& x) {
#pragma unroll
  for (int run = 0; run < 2; ++run) {
    Words<kVectorBytes> words;
#pragma unroll
    for (int i = 0; i < kRun; i += 2) {
      words.at[i / 2] = pack_pair<T>(x.at[run * kRun + i], x.at[run * kRun + i + 1]);
    }
    store(reinterpret_cast<uint32_t*>(to + run * head_size / 2), words);
  }
}

// A group of adjacent threads handles one head of one token, both its key and its value.
template <class T, int kSize>
__global__ void gather_compact(const Gather gather, const TokenGrid grid) {
  using Head = CompactHead<kSize, kRun>;
  const auto [token, column] = grid.locate();
  const uint32_t head = column / Head::kLanes, dim = column % Head::kLanes * kRun;
  pdl_wait();
  const int64_t wanted = token < grid.tokens ? entry(gather.indices, token) : Gather::kZeros - 1;
  const bool is_skipped = wanted < Gather::kZeros;
  if (__all_sync(kAllLanes, is_skipped)) return;

  const int slot = checked(gather.indices, wanted);
  const Head keys(gather.compact, slot, gather.block_size, head, false);
  const Head values(gather.compact, slot, gather.block_size, head, true);
  const typename Head::Fetched fetched[] = {keys.fetch(), values.fetch()};
  const auto key = keys.decode(fetched[0]), value = values.decode(fetched[1]);
  if (is_skipped) return;
  store_runs(address<T>(gather.key.rows, token, head, 0) + dim, kSize, key);
  store_runs(address<T>(gather.value.rows, token, head, 0) + dim, kSize, value);
}

template <class T>
void launch_for(const Gather& gather, cudaStream_t stream) {
  with_head_size(gather.compact.tile.head_size, [&](auto size) {
    launch_per_token<gather_compact<T, size()>>(gather.tokens, gather.heads * size() / (2 * kRun),
                                                stream, gather);
  });
}

}  // namespace

void launch_compact_gather(const Gather& gather, cudaStream_t stream) {
  gather.dtype == Dtype::kHalf ? launch_for<__half>(gather, stream)
                               : launch_for<__nv_bfloat16>(gather, stream);
}

}  // namespace kvslice
