#include "attention/launch.cuh"

template void kvslice::launch_attend<__half>(const AttentionArgs&, cudaStream_t);
