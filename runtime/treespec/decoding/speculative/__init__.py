"""Decoding from left to right, verifying a tree of draft tokens in each forward pass."""
