"""Training a block drafter on its target's own answers. docs/distill.md gives the recipe."""
