"""Training a block drafter on its target model's own answers. docs/distill.md gives the recipe."""
