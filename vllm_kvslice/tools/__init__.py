"""Holds small utilities that several commands share."""
