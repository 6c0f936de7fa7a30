"""This package holds the benchmarks. Each checks a result first, then times it beside its peers."""
