"""With `VLLM_KVSLICE_CPU=1`, this package lets vLLM's PyPI wheel serve without an accelerator."""
