#include "attention/launch.cuh"

template void kvslice::launch_attend<kvslice::Compact<8>>(const AttentionArgs&, cudaStream_t);
