// One layer's attention: the kernel for its cache, then the combine.
#include "attention/combine.cuh"
#include "common/launch.cuh"

namespace kvslice {

template <class Element>
void launch_attend(const AttentionArgs& args, cudaStream_t stream);  // In attend.cuh.

void launch_attention(const AttentionArgs& args, cudaStream_t stream) {
  const StepShape& shape = args.shape;
  if (shape.element_bytes == 1) {
    launch_attend<uint8_t>(args, stream);
  } else if (args.dtype == Dtype::kHalf) {
    launch_attend<__half>(args, stream);
  } else {
    launch_attend<__nv_bfloat16>(args, stream);
  }

  // Enough threads for a request that spans all partitions. The kernel itself adapts to the plan.
  constexpr int kBlocksPerSm = 6;
  const int64_t quads = int64_t{shape.tokens} * shape.query_heads * shape.head_size / kQuad;
  const int most =
      kBlocksPerSm * device_attribute(cudaDevAttrMultiProcessorCount) * kCombineThreads;
  const int64_t threads =
      std::min<int64_t>(quads << ways_shift(quads, args.plan.partitions, most), most);
  launch<combine_partials>(ceil_div(threads, kCombineThreads), kCombineThreads, stream, args);
}

}  // namespace kvslice
