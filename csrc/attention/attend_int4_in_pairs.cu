// This kernel serves a step on kvslice_int4 that may have wide items, which need Hopper.
#include "attention/int4/attend.cuh"
#include "common/launch.cuh"
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "attention/int4/wide_consumer.cuh"
#include "attention/int4/wide_producer.cuh"
#include "attention/wide/block.cuh"
#endif

namespace kvslice {

// ptxas would serialise the wgmmas of a kernel that chose the model's type `Half` at run time.
template <class Half, int kSize, bool kNarrowFirst>
__global__ void __launch_bounds__(kPairThreads, 1)
    attend_int4_in_pairs(const __grid_constant__ AttentionArgs args,
                         const __grid_constant__ RecentCache recent) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __builtin_assume((args.dtype == Dtype::kHalf) == std::is_same_v<Half, __half>);
  constexpr int kNarrowGroups = kSize < kLongestWholeHead ? 3 : 2;
  static_assert(kNarrowGroups * sizeof(Int4Memory<kSize>) <= kPairItemsAt);
  run_pair_block<Ring<CodeTraits<kSize>>, kNarrowGroups, 56, attend_wide_int4<Half, kSize>,
                 kNarrowFirst>(
      args,
      [&](int kv_head, PairItems items) {
        CodeProducer<kSize>(args, recent, kv_head, items).run();
      },
      [&](int number, int kv_head, const WorkItem& first) {
        run_int4_items<kSize>(args, recent, {number, kv_head}, first);
      });
#endif
}

template <class Half>
void launch_for(const AttentionArgs& args, const RecentCache& recent, cudaStream_t stream) {
  const int blocks = args.plan.pair_blocks(args.shape.kv_heads);
  // Short queries have wide items only if they share a prefix.
  const bool is_mostly_narrow = args.shape.query_rows() <= kMaxRowsBesideWgmma;
  with_head_size(args.shape.head_size, [&](auto size) {
    is_mostly_narrow ? launch<attend_int4_in_pairs<Half, size(), true>, kPairBytes>(
                           blocks, kPairThreads, stream, args, recent)
                     : launch<attend_int4_in_pairs<Half, size(), false>, kPairBytes>(
                           blocks, kPairThreads, stream, args, recent);
  });
}

void launch_int4_in_pairs(const AttentionArgs& args, const RecentCache& recent,
                          cudaStream_t stream) {
  args.dtype == Dtype::kHalf ? launch_for<__half>(args, recent, stream)
                             : launch_for<__nv_bfloat16>(args, recent, stream);
}

}  // namespace kvslice
