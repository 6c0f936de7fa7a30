"""This package starts and queries the `vllm serve` processes that the commands compare."""
