// The grids of decode attention.
#include "../kernels/decode.cuh"
#include "launch.cuh"

namespace kvslice {
namespace {

constexpr int kMaxResident = 512;  // With the longest request's tiles, this fills 31 bits.
constexpr int kMaxSplits = 64, kMaxWays = kMaxSplits / kJoinedAtOnce, kJoinThreads = 128;

struct Grid {
  int kv_heads, crews, crew_size;
  Seating seating;

  explicit Grid(const Decode& decode)
      : kv_heads(decode.query_heads / decode.group),
        crews(ceil_div(decode.requests, kWarp)),
        crew_size(std::min(decode.requests, kWarp)) {
    int device, sms;
    check(cudaGetDevice(&device));
    check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device));
    const uint32_t resident = std::clamp(sms * kDecodeBlocksPerSm / kv_heads, 1,
                                         std::min(crew_size * kMaxSplits, kMaxResident));
    seating = {resident, kMaxSplits, resident + crew_size - 1};
  }
};

template <class Element, int kSize>
void launch_sized(const Decode& decode, float* scratch, cudaStream_t stream) {
  const Grid grid(decode);
  launch<attend_splits<Element, kSize>>(dim3(grid.kv_heads, grid.seating.rows, grid.crews),
                                        kDecodeWarps * kWarp, stream, decode, grid.seating,
                                        scratch);
  uint32_t ways = 1;  // Enough to load an average request's splits all at once.
  while (ways < kMaxWays && ways * kJoinedAtOnce < grid.seating.resident / grid.crew_size)
    ways *= 2;
  const int64_t threads = decode.query_heads * kSize / kQuad * ways;
  launch<join_splits<kSize>>(dim3(ceil_div(threads, kJoinThreads), decode.requests), kJoinThreads,
                             stream, decode, grid.seating, scratch, Divider(ways));
}

template <class Element>
void launch_of(const Decode& decode, float* scratch, cudaStream_t stream) {
  constexpr int x = kPiece<Element>;
  if (!is_wide(decode.query, decode.head_size, x, sizeof(Element)) ||
      !is_wide(decode.out, decode.head_size, kQuad, sizeof(uint16_t)) ||
      !is_wide(decode.key, x, sizeof(Element)) || !is_wide(decode.value, x, sizeof(Element))) {
    throw std::invalid_argument(
        "kvslice: out, query and the caches need dense heads that are aligned to 16 bytes");
  }
  decode.head_size == 64 ? launch_sized<Element, 64>(decode, scratch, stream)
                         : launch_sized<Element, 128>(decode, scratch, stream);
}

}  // namespace

int64_t decode_scratch(const Decode& decode) {
  const Grid grid(decode);
  return int64_t{grid.crews} * grid.seating.rows * decode.query_heads * (decode.head_size + kQuad);
}

void launch_decode(const Decode& decode, float* scratch, cudaStream_t stream) {
  if (decode.is_fp8) return launch_of<uint8_t>(decode, scratch, stream);
  decode.dtype == Dtype::kHalf ? launch_of<__half>(decode, scratch, stream)
                               : launch_of<__nv_bfloat16>(decode, scratch, stream);
}

}  // namespace kvslice
