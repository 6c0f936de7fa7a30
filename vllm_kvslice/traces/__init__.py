"""This package reads files of recorded traffic."""
