// Indices live on the device, so only a kernel can find one that is out of range. It skips that
// entry and leaves a record in host memory, which the host reads without waiting for the device.
#pragma once

#include "common/args.h"

namespace kvslice {

enum class IndexKind { kSlot, kGatheredSlot, kPosition, kBlock, kLength, kQueryStart };

// Throws, once, for a fault that an earlier kernel has left.
void raise_if_faulted();

// Where the next kernel reports to. Throws first if an earlier one has.
Fault* fault_record(IndexKind kind);

}  // namespace kvslice
