"""Drafting with a neural drafter: a block drafter, an MTP head, or a small draft model."""
