"""Honest timing and comparison of back ends."""
