"""Prefill attention in tiles. `buckets` and `plan` are pure Python; the rest needs torch."""
