# The plugin on vLLM's official image. This file has never been built: see docs/operating.md.
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0
FROM ${VLLM_IMAGE}

# Empty means every supported GPU. One compute capability, such as 9.0, builds several times faster.
ARG KVSLICE_CUDA_ARCHS=
# vLLM's image has nvcc for the kernels that it compiles at run time. Building needs no GPU.
RUN --mount=type=bind,target=/tmp/kvslice,rw \
    KVSLICE_BUILD_CUDA=1 python3 -m pip install --no-cache-dir /tmp/kvslice
RUN kvslice check --device cpu --require kernels
