#include "attention/launch.cuh"

template void kvslice::launch_attend<kvslice::Compact<4>>(const AttentionArgs&, cudaStream_t);
