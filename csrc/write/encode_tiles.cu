// This kernel encodes the tiles of kvslice_int4 that a step completes. A thread block encodes one
// head of one tile at a time, and a group of adjacent lanes holds one token.
#include <cmath>

#include "common/launch.cuh"
#include "formats/int4.cuh"

namespace kvslice {
namespace {

constexpr int kMaxJobs = 64;  // A thread block encodes at most this many tiles.
// For 8 even levels, this multiple of the RMS has the least Gaussian error.
constexpr float kValueStep = 0.586f;

// A job is one tile to encode.
struct Job {
  int request = -1, first_key;
  int context;       // The request has this many tokens before the step.
  int token_offset;  // Key k from `context` on is the step's token k + `token_offset`.
};

template <int kSize>
class TileEncoder {
 public:
  static constexpr int kLanes = kSize / kInt4Run, kThreads = kInt4Tokens * kLanes;

  __device__ explicit TileEncoder(const Encode& args) : args_(args) {}

  __device__ void run(const Job& job) {
    const RecentCache& recent = args_.recent;
    const int key = job.first_key + row_;
    const bool is_dense = args_.key.data && key >= job.context;
    const Division place = divide(key, recent.block_size);
    const Division slot = divide(job.first_key, args_.block_size);
    const int first_column = divide(job.first_key, recent.block_size).quotient;
    const int first_block = entry(recent.table, job.request, first_column);
    const int own_block = entry(recent.table, job.request, place.quotient);
    const int target = entry(args_.table, job.request, slot.quotient);
    if (job.first_key < job.context && first_block == kNotHeld) return;
    const int block = checked(args_.blocks, target);
    if (block < 0) return;

    const int source = is_dense ? -1 : checked(recent.blocks, own_block);
    const auto fetch = [&](const Rows& rows, const PagedCache& cache) -> Words<2 * kInt4Run> {
      const uint16_t* from;
      if (is_dense) {
        from = address<uint16_t>(rows, key + job.token_offset, blockIdx.y, 0);
      } else if (source >= 0) {
        from =
            reinterpret_cast<const uint16_t*>(address(cache, source, place.remainder, blockIdx.y));
      } else {
        return {};
      }
      return load_words<kInt4Run>(from + dim_);
    };
    const auto key_words = fetch(args_.key, recent.key);
    const auto value_words = fetch(args_.value, recent.value);
    tile_ = int4_tile<kSize>(args_.tiles, {uint32_t(block), slot.remainder}, blockIdx.y);
    Int4Run keys = rotated(key_words, false);
    subtract_center(keys, job.first_key == 0);
    store_keys(keys, value_codes(rotated(value_words, value_sign(row_) < 0)));
  }

 private:
  using Codes = Pack<int, kInt4Run>;
  static constexpr int kWarps = kThreads / kWarp;

  __device__ Int4Run rotated(const Words<2 * kInt4Run>& words, bool is_negated) const {
    Int4Run x;
#pragma unroll
    for (int i = 0; i < kInt4Run; ++i) {
      const auto pair = args_.dtype == Dtype::kHalf ? unpack_pair<__half>(words.at[i / 2])
                                                    : unpack_pair<__nv_bfloat16>(words.at[i / 2]);
      x.at[i] = pair.at[i % 2] * kInverseRoot<kSize>;
    }
    // If the key and the value had the same signs, the compiler would keep a mask for each element
    // from one to the other, and spill.
    flip_signs<kInt4Run>(x.at, signs_from<0, kSize>(dim_) ^ (is_negated ? ~0u : 0));
    hadamard<kLanes>(x);
    return x;
  }

  __device__ static float largest(const Int4Run& x) {
    float most = 0;
#pragma unroll
    for (float each : x.at) most = max_or_nan(most, fabsf(each));
#pragma unroll
    for (int delta = 1; delta < kLanes; delta *= 2) {
      most = max_or_nan(most, __shfl_xor_sync(kAllLanes, most, delta));
    }
    return most;
  }

  // Returns the sum over the lanes that are `kFrom` to `kTo` / 2 apart.
  template <int kFrom, int kTo>
  __device__ static float sum_across(float sum) {
#pragma unroll
    for (int delta = kFrom; delta < kTo; delta *= 2) sum += __shfl_xor_sync(kAllLanes, sum, delta);
    return sum;
  }

  __device__ static float inverse(float x) { return x > 0 ? fminf(__frcp_rn(x), FLT_MAX) : 0; }

  __device__ void store_bytes(int offset, const Codes& codes) const {
    store(reinterpret_cast<uint32_t*>(tile_ + offset + dim_),
          make_vector<uint8_t>([&](int i) { return codes.at[i]; }));
  }

  // Stores a scale and returns it as rounded. An infinite one becomes NaN, so that no weight can
  // hide it.
  __device__ float store_scale(int index, float scale) const {
    __nv_bfloat16 stored = scale;
    if (!isfinite(static_cast<float>(stored))) stored = NAN;
    auto* const scales = reinterpret_cast<__nv_bfloat16*>(tile_ + Int4Tile{kSize}.scales());
    if (dim_ == 0) scales[index] = stored;
    return stored;
  }

  // Returns this lane's part of the tile's mean key, or of its first key in a request's first tile.
  __device__ Int4Run find_center(const Int4Run& keys, bool is_first) const {
    __shared__ alignas(kVectorBytes) float sums[kWarps][kSize], center[kSize];
    Int4Run part;
#pragma unroll
    for (int i = 0; i < kInt4Run; ++i) {
      const float own = !is_first ? keys.at[i] * (1.f / kInt4Tokens) : row_ ? 0 : keys.at[i];
      part.at[i] = sum_across<kLanes, kWarp>(own);
    }
    if (threadIdx.x % kWarp < kLanes) store(sums[threadIdx.x / kWarp] + dim_, part);
    __syncthreads();
    if (threadIdx.x < kSize) {
      float total = 0;
#pragma unroll
      for (const auto& each : sums) total += each[threadIdx.x];
      center[threadIdx.x] = total;
    }
    __syncthreads();
    return load<kInt4Run>(center + dim_);
  }

  // Stores the centre, and subtracts what the stored bytes stand for from the keys.
  __device__ void subtract_center(Int4Run& keys, bool is_first) const {
    const Int4Run center = find_center(keys, is_first);
    const float most = largest(center);
    const int exponent = isfinite(most) ? max((bit_cast<int>(most) >> 23) - 14, 0) : 255;
    const float step = center_step(exponent), factor = inverse(step);
    Codes bytes;
#pragma unroll
    for (int i = 0; i < kInt4Run; ++i) {
      int level = __float2int_rd(center.at[i] * factor) + (1 << 15);
      // The first low byte is the exponent, so its high byte is chosen to suit that.
      if (i == 0 && dim_ == 0)
        level = min(max(level - exponent + 128 >> 8, 0), 255) << 8 | exponent;
      keys.at[i] -= (level - kCenterZero) * step;
      bytes.at[i] = row_ ? level : level >> 8;
    }
    if (row_ < 2) store_bytes(Int4Tile{kSize}.center() + row_ * kSize, bytes);
  }

  // Stores the scale that makes the value unbiased along itself, and returns its codes.
  __device__ Codes value_codes(Int4Run values) const {
    const float most = largest(values), unit = inverse(most);  // This keeps the squares in range.
    float power = 0, product = 0;
#pragma unroll
    for (float& each : values.at) each *= unit, power += each * each;
    power = sum_across<1, kLanes>(power);
    const float factor = rsqrtf(power * (kValueStep * kValueStep / kSize));
    Codes codes;
#pragma unroll
    for (int i = 0; i < kInt4Run; ++i) {
      codes.at[i] = min(max(__float2int_rd(values.at[i] * factor), -4), 3) + 4;
      product += (codes.at[i] - kValueZero) * values.at[i];
    }
    product = sum_across<1, kLanes>(product);
    store_scale(kInt4Tokens + row_, most == 0 ? 0 : most * __fdividef(power, product));
    return codes;
  }

  // Stores the byte that is nearest to each key's element, of those that end in the value's code.
  __device__ void store_keys(const Int4Run& keys, Codes codes) const {
    const float factor = inverse(store_scale(row_, largest(keys) * (1 / kKeyZero)));
#pragma unroll
    for (int i = 0; i < kInt4Run; ++i) {
      const int high = __float2int_rn((keys.at[i] * factor + (kKeyZero - codes.at[i])) / 8);
      codes.at[i] += 8 * min(max(high, 0), 31);
    }
    store_bytes(row_ * kSize, codes);
  }

  const Encode& args_;
  const uint32_t row_ = threadIdx.x / kLanes, dim_ = threadIdx.x % kLanes * kInt4Run;
  char* tile_;
};

// The step's tiles are numbered without a prefix sum. Those of request r begin at r plus a 64th of
// its query start, which leaves room for every tile that it can complete.
__host__ __device__ int count_numbers(const Encode& args) {
  return args.requests + args.tokens / kInt4Tokens;
}

// Lists the tiles whose numbers fall to this thread block. Returns false if a query start is bad.
__device__ bool find_jobs(const Encode& args, Job* jobs) {
  bool is_faulty = false;
  for (int r = threadIdx.x; r < args.requests; r += blockDim.x) {
    const int start = entry(args.query_starts, r), stop = entry(args.query_starts, r + 1);
    const int length = max(checked(args.lengths, entry(args.lengths, r)), 0);
    if (start < 0 || stop < start || stop > args.tokens) {
      store(args.query_starts.fault, Pack<Fault, 1>{{{start < 0 ? start : stop, 0, 1}}});
      is_faulty = true;
      continue;
    }
    const int context = max(length - (stop - start), 0), first = context / kInt4Tokens;
    const uint32_t count = length / kInt4Tokens - first, number = r + start / kInt4Tokens;
    if (!count) continue;
    const uint32_t own = (blockIdx.x + gridDim.x - number % gridDim.x) % gridDim.x;
    for (uint32_t i = own; i < count; i += gridDim.x) {
      jobs[(number + i) / gridDim.x] = {r, int(first + i) * kInt4Tokens, context, stop - length};
    }
  }
  return !__syncthreads_or(is_faulty);
}

template <int kSize>
__global__ void __launch_bounds__(TileEncoder<kSize>::kThreads, 256 / kSize)
    encode_tiles(const __grid_constant__ Encode args) {
  __shared__ Pack<int, sizeof(Job) / sizeof(int)> memory[kMaxJobs];
  Job* const jobs = reinterpret_cast<Job*>(memory);
  if (threadIdx.x < kMaxJobs) jobs[threadIdx.x] = {};
  __syncthreads();
  pdl_wait();
  if (!find_jobs(args, jobs)) return;
#pragma unroll 1
  for (int i = 0; i * gridDim.x < count_numbers(args); ++i) {
    if (jobs[i].request >= 0) TileEncoder<kSize>(args).run(jobs[i]);
  }
}

}  // namespace

// Most steps complete few tiles, so the grid is no larger than what the GPU runs at once.
void launch_encode(const Encode& args, cudaStream_t stream) {
  with_head_size(args.tiles.tile.head_size, [&](auto size) {
    const int64_t numbers = count_numbers(args);
    const int64_t resident = device_attribute(cudaDevAttrMultiProcessorCount) * (256 / size());
    const int blocks = std::clamp(resident / args.heads, ceil_div(numbers, kMaxJobs), numbers);
    launch<encode_tiles<size()>>(dim3(blocks, args.heads), TileEncoder<size()>::kThreads, stream,
                                 args);
  });
}

}  // namespace kvslice
