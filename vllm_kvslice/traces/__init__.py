"""Reads files of recorded traffic."""
