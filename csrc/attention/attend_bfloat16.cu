#include "attention/launch.cuh"

template void kvslice::launch_attend<__nv_bfloat16>(const AttentionArgs&, cudaStream_t);
