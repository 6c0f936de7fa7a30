// The write into a compact cache: rotate, scale and pack in one pass.
#include "common/launch.cuh"
#include "formats/compact.cuh"

namespace kvslice {
namespace {

constexpr int kRun = kPiece<uint16_t>;

// Each of a token's keys and values gets `lanes` adjacent threads.
template <class T>
__global__ void write_compact(const __grid_constant__ Write write, const TokenGrid grid,
                              const Divider lanes) {
  const auto [token, column] = grid.locate();
  const auto [vector, lane] = divide(column, lanes);
  const bool is_value = vector >= write.heads;
  const uint32_t head = vector - (is_value ? write.heads : 0);
  const Side& side = is_value ? write.value : write.key;
  const T* from = address<const T>(side.rows, token, head, lane * kRun);
  pdl_wait();

  Words<kPieceBytes> runs[2] = {};
  int slot = -1;
  if (token < grid.tokens) {
    runs[0] = load_words<kRun>(from), runs[1] = load_words<kRun>(from + side.head_size / 2);
    slot = checked(write.slots, entry(write.slots, token));
  }
  CompactVector<kRun>(write.compact, slot, write.block_size, head, is_value)
      .write(convert<float>(bit_cast<Pack<T, 2 * kRun>>(runs)));
}

template <class T>
void launch_for(const Write& write, cudaStream_t stream) {
  const int lanes = write.key.head_size / (2 * kRun);
  launch_per_token<write_compact<T>>(write.tokens, 2 * write.heads * lanes, stream, write,
                                     Divider(lanes));
}

}  // namespace

void launch_compact_write(const Write& write, cudaStream_t stream) {
  write.dtype == Dtype::kHalf ? launch_for<__half>(write, stream)
                              : launch_for<__nv_bfloat16>(write, stream);
}

}  // namespace kvslice
