#include "faults.h"

#include <torch/csrc/stable/library.h>

#include <atomic>
#include <cstring>
#include <iterator>
#include <stdexcept>
#include <string>

namespace kvslice {
namespace {

constexpr const char* kArguments[] = {"slot_mapping", "slots",        "positions",   "block_table",
                                      "seq_lens",     "query_starts", "recent_table"};
constexpr size_t kKinds = std::size(kArguments);

std::atomic<Fault*> records{nullptr};

// The first call may come during a graph capture, which in its default mode forbids allocating.
Fault* allocate_records() {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);
  void* memory = nullptr;
  const cudaError_t error =
      cudaHostAlloc(&memory, kKinds * sizeof(Fault), cudaHostAllocMapped | cudaHostAllocPortable);
  cudaThreadExchangeStreamCaptureMode(&mode);
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("kvslice: CUDA error: ") + cudaGetErrorString(error));
  }
  std::memset(memory, 0, kKinds * sizeof(Fault));
  return records = static_cast<Fault*>(memory);
}

}  // namespace

void raise_if_faulted() {
  volatile Fault* all = records;
  for (size_t kind = 0; all && kind < kKinds; ++kind) {
    if (!all[kind].seen) continue;
    all[kind].seen = 0;
    const std::string rule = kind == static_cast<size_t>(IndexKind::kQueryStart)
                                 ? "but each entry must exceed the previous one by 0 to "
                                   "max_query_len, and be at most tokens"
                                 : "outside [0, " + std::to_string(all[kind].limit) + ")";
    throw std::runtime_error("kvslice: an earlier call's " + std::string(kArguments[kind]) +
                             " held " + std::to_string(all[kind].index) + ", " + rule +
                             "; that entry was skipped, so the call's result is incomplete");
  }
}

Fault* fault_record(IndexKind kind) {
  static Fault* const all = allocate_records();
  raise_if_faulted();
  return all + static_cast<int>(kind);
}

STABLE_TORCH_LIBRARY_FRAGMENT(kvslice, m) { m.def("raise_if_faulted() -> ()"); }

STABLE_TORCH_LIBRARY_IMPL(kvslice, CompositeExplicitAutograd, m) {
  m.impl("raise_if_faulted", TORCH_BOX(&raise_if_faulted));
}

}  // namespace kvslice
