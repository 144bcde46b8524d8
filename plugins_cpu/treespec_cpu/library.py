"""The file names of compiled libraries. The build hook runs this file too, so it imports nothing of treespec."""

import hashlib
import sys
from pathlib import Path


def library_path(main: Path) -> Path:
    """Return the path of the library that is compiled from the source file `main`, in the same folder.

    The name includes a hash of the sources, so an edited checkout never runs an old build.
    """
    source = b"".join(path.read_bytes() for path in sorted(main.parent.iterdir()) if path.suffix in (".cpp", ".h"))
    suffix = "dll" if sys.platform == "win32" else "so"
    return main.with_name(f"{main.stem}-{hashlib.sha256(source).hexdigest()[:12]}.{suffix}")
