"""Telling the user how to add an extra to the installation that is running."""

import json
import sys
from collections.abc import Iterable, Iterator

_DISTRIBUTION = "treespec-llm"


def install_advice(*extras: str) -> str:
    """Return a sentence with the command that installs these extras.

    An installation from a wheel or a git URL has no clone to install from, and the `pip` on the PATH may belong to
    another environment. So the command names this Python and the extras' own packages. It never names treespec,
    which is not on PyPI.
    """
    from importlib import metadata  # this and `packaging` would slow the start of every command

    installed = next(iter(metadata.distributions(name=_DISTRIBUTION)), None)
    # An editable installation's clone may be newer than its metadata.
    if installed is None or _is_editable(installed.read_text("direct_url.json")):
        return f'Run pip install ".[{",".join(extras)}]" in treespec\'s folder.'
    packages = dict.fromkeys(f'"{each}"' for each in _added_by(extras, installed.requires or []))
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return f"Run: {python} -m pip install {' '.join(packages)}"


def _is_editable(direct_url: str | None) -> bool:
    """Return whether the record of an installation's origin (PEP 610) says that it is editable."""
    return bool(json.loads(direct_url or "{}").get("dir_info", {}).get("editable"))


def _added_by(extras: Iterable[str], requirements: list[str]) -> Iterator[str]:
    """Yield the requirements that these extras add on this platform, also by way of other extras."""
    from packaging.requirements import Requirement

    for requirement in map(Requirement, requirements):
        marker, requirement.marker = requirement.marker, None
        if marker and not marker.evaluate({"extra": ""}) and any(marker.evaluate({"extra": each}) for each in extras):
            if requirement.name == _DISTRIBUTION:
                yield from _added_by(requirement.extras, requirements)
            else:
                yield str(requirement)
