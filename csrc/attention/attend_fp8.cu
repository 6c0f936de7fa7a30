#include "attention/launch.cuh"

template void kvslice::launch_attend<uint8_t>(const AttentionArgs&, cudaStream_t);
