"""This package decides which of our paths can serve a layer, without importing torch or vLLM."""
