// This kernel writes into a compact cache. It rotates, quantises and packs in one pass.
#include "common/launch.cuh"
#include "formats/compact.cuh"

namespace kvslice {
namespace {

constexpr int kRun = kPerVector<uint16_t>;

// A group of adjacent threads handles one head of one token, both its key and its value.
template <class T, int kSize>
__global__ void write_compact(const __grid_constant__ Write write, const TokenGrid grid) {
  using Head = CompactHead<kSize, kRun>;
  const auto [token, column] = grid.locate();
  const uint32_t head = column / Head::kLanes, dim = column % Head::kLanes * kRun;
  const T* from[] = {address<const T>(write.key.rows, token, head, 0) + dim,
                     address<const T>(write.value.rows, token, head, 0) + dim};
  pdl_wait();

  Words<kVectorBytes> runs[2][2] = {};
  int slot = -1;
  if (token < grid.tokens) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      runs[i / 2][i % 2] = load_words<kRun>(from[i / 2] + i % 2 * kSize / 2);
    slot = checked(write.slots, entry(write.slots, token));
  }
#pragma unroll
  for (int is_value = 0; is_value < 2; ++is_value) {
    typename Head::Elements x;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const auto pair = unpack_pair<T>(runs[is_value][2 * i / kRun].at[i % (kRun / 2)]);
      x.at[2 * i] = pair.at[0], x.at[2 * i + 1] = pair.at[1];
    }
    Head(write.compact, slot, write.block_size, head, is_value).write(x);
  }
}

template <class T>
void launch_for(const Write& write, cudaStream_t stream) {
  with_head_size(write.key.head_size, [&](auto size) {
    launch_per_token<write_compact<T, size()>>(write.tokens, write.heads * size() / (2 * kRun),
                                               stream, write);
  });
}

}  // namespace

void launch_compact_write(const Write& write, cudaStream_t stream) {
  write.dtype == Dtype::kHalf ? launch_for<__half>(write, stream)
                              : launch_for<__nv_bfloat16>(write, stream);
}

}  // namespace kvslice
