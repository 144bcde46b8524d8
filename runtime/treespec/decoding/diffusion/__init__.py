"""Decoding for diffusion models, which fill and edit many positions in each pass. docs/diffusion.md has the rules."""
