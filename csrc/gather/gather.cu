// This file launches the gather and the merge.
#include <utility>

#include "common/launch.cuh"
#include "gather/gather.cuh"

namespace kvslice {
namespace {

template <class Bits, class Out = Bits>
void launch_gather_of(const Gather& gather, cudaStream_t stream) {
  constexpr int x = kPerVector<Out>;
  if (!is_vectorizable(gather.key, x, sizeof(Out), sizeof(Bits)) ||
      !is_vectorizable(gather.value, x, sizeof(Out), sizeof(Bits))) {
    throw std::invalid_argument(
        "kvslice: key, value and the caches need dense heads that are aligned to 16 bytes");
  }
  const int vectors = gather.key.head_size / x;
  launch_per_token<gather_tokens<Bits, Out>>(gather.tokens, gather.heads * vectors, stream, gather,
                                             Divider(vectors));
}

template <class T, int N>
void launch_merge_width(const Merge& merge, cudaStream_t stream) {
  const int vectors = merge.head_size / N;
  launch_per_token<merge_rows<T, N>>(merge.tokens, int64_t{merge.heads} * vectors, stream, merge,
                                     Divider(vectors));
}

template <class T>
void launch_merge_of(const Merge& merge, cudaStream_t stream) {
  constexpr int width = kPerVector<T>;
  const auto is_aligned = [&](const Rows& rows, bool is_float) {
    return is_vectorizable(rows, merge.head_size, width, is_float ? sizeof(float) : sizeof(T));
  };
  is_aligned(merge.a, merge.a_is_float) && is_aligned(merge.b, false) &&
          is_aligned(merge.out, merge.out_is_float)
      ? launch_merge_width<T, width>(merge, stream)
      : launch_merge_width<T, 1>(merge, stream);
}

// A merge treats heads and tokens alike, so swap them if that makes the accesses coalesce.
Merge in_memory_order(Merge merge) {
  if (merge.b.head <= merge.b.token) return merge;
  std::swap(merge.tokens, merge.heads);
  for (Rows* rows : {&merge.a, &merge.b, &merge.out}) std::swap(rows->token, rows->head);
  for (Lse* lse : {&merge.a_lse, &merge.b_lse, &merge.out_lse}) std::swap(lse->token, lse->head);
  return merge;
}

}  // namespace

void launch_gather(const Gather& gather, cudaStream_t stream) {
  if (gather.dequantizes) {
    return gather.dtype == Dtype::kHalf ? launch_gather_of<uint8_t, __half>(gather, stream)
                                        : launch_gather_of<uint8_t, __nv_bfloat16>(gather, stream);
  }
  if (gather.element_bytes == 1) return launch_gather_of<uint8_t>(gather, stream);
  if (gather.element_bytes == 2) return launch_gather_of<uint16_t>(gather, stream);
  launch_gather_of<uint32_t>(gather, stream);
}

void launch_merge(const Merge& merge, cudaStream_t stream) {
  const Merge ordered = in_memory_order(merge);
  if (merge.dtype == Dtype::kHalf) return launch_merge_of<__half>(ordered, stream);
  if (merge.dtype == Dtype::kBfloat16) return launch_merge_of<__nv_bfloat16>(ordered, stream);
  launch_merge_of<float>(ordered, stream);
}

}  // namespace kvslice
