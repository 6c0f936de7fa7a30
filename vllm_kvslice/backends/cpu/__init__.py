"""Serving without an accelerator, on vLLM's PyPI wheel (`VLLM_KVSLICE_CPU=1`)."""
