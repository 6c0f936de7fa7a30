"""Benchmarks. Each checks its output first, then times it beside its peers in the same run."""
