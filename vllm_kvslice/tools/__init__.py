"""This package holds small utilities that several commands share."""
