"""Decides which of our paths can serve a layer. This package imports neither torch nor vLLM."""
