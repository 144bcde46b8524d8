"""Drafting with a neural drafter: a block drafter, or a small draft model."""
