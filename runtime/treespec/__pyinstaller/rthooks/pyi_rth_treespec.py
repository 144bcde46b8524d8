"""Runs before the app's own code, so that treespec's child processes never start the app."""

from treespec.utils.subprocesses import freeze_support

freeze_support()
