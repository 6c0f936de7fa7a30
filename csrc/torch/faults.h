// Indices live on the device, so only a kernel can find one that is out of range, which we call a
// fault. The kernel skips that entry and leaves a record in host memory, which the host reads
// without waiting for the device.
#pragma once

#include "common/args.h"

namespace kvslice {

enum class IndexKind {
  kSlot,
  kGatheredSlot,
  kPosition,
  kBlock,
  kLength,
  kQueryStart,
  kRecentBlock
};

// Throws if an earlier kernel has reported a fault. Each fault is thrown only once.
void raise_if_faulted();

// Returns the record in which the next kernel reports a fault. It first calls `raise_if_faulted`.
Fault* fault_record(IndexKind kind);

}  // namespace kvslice
