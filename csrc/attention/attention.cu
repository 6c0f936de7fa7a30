// One layer's attention launches the kernel for its cache format, and then the combine kernel.
#include "attention/combine.cuh"
#include "common/launch.cuh"

namespace kvslice {

template <class Element>
void launch_attend(const AttentionArgs& args, cudaStream_t stream);  // launch.cuh defines this.
void launch_attend_int4(const AttentionArgs& args, const RecentCache& recent, cudaStream_t stream);

namespace {

int max_combine_blocks() { return 6 * device_attribute(cudaDevAttrMultiProcessorCount); }

// The grid is sized for a request that is split over all partitions. The kernel adapts to the plan.
void launch_combine(const AttentionArgs& args, cudaStream_t stream) {
  const StepShape& shape = args.shape;
  const int64_t quads = int64_t{shape.tokens} * shape.query_heads * shape.head_size / kQuad;
  const int max_threads = max_combine_blocks() * kCombineThreads;
  const int64_t threads =
      std::min<int64_t>(quads << ways_shift(quads, args.plan.partitions, max_threads), max_threads);
  launch<combine_partials>(ceil_div(threads, kCombineThreads), kCombineThreads, stream, args);
}

}  // namespace

void launch_attention(const AttentionArgs& args, const RecentCache& recent, cudaStream_t stream) {
  switch (args.format) {
    case CacheFormat::kFloat16:
      launch_attend<__half>(args, stream);
      break;
    case CacheFormat::kBfloat16:
      launch_attend<__nv_bfloat16>(args, stream);
      break;
    case CacheFormat::kE4M3:
      launch_attend<uint8_t>(args, stream);
      break;
    case CacheFormat::kInt8:
      launch_attend<Compact<8>>(args, stream);
      break;
    case CacheFormat::kK8V4:
      launch_attend<Compact<4>>(args, stream);
      break;
    case CacheFormat::kInt4:
      launch_attend_int4(args, recent, stream);
      break;
    default:
      throw std::invalid_argument("kvslice: the attention kernel cannot read this cache format");
  }
  if (!args.shape.keeps_tiles_whole()) launch_combine(args, stream);
}

}  // namespace kvslice
