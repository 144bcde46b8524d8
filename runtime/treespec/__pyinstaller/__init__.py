"""treespec's hooks for PyInstaller, which finds them through an entry point."""

from pathlib import Path


def hook_folders() -> list[str]:
    return [str(Path(__file__).parent)]
