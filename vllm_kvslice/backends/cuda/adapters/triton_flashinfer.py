"""This adapter is for TRITON_FLASHINFER, the multimodal composite for Blackwell."""

from vllm.v1.attention.backends.triton_flashinfer import TritonFlashInferBackend

from vllm_kvslice.backends.cuda.adapters.composite import adapt
from vllm_kvslice.backends.cuda.adapters.flashinfer import KVSliceFlashInferBackend


class KVSliceTritonFlashInferBackend(adapt(TritonFlashInferBackend, KVSliceFlashInferBackend)):  # type: ignore[misc]
    pass
