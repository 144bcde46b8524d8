"""The `auto` n-gram drafter in plain Python: the slow reference that the product's C++ must match, tree for tree."""
