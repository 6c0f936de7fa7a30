"""This package computes prefill attention in tiles. Planning them does not need torch."""
