"""What each path supports, and why not. Pure Python: no torch, and no vLLM."""
