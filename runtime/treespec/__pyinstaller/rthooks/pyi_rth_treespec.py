"""Runs before the app's own code, so that treespec's child processes never start the app."""

from treespec.children import freeze_support

freeze_support()
