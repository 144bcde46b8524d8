"""Drawing plots as text."""

import math
from collections.abc import Mapping, Sequence

_HEIGHT = 14
_COLUMN = 4
_MARKS = "ox+*#@%&"


def plot(series: Mapping[str, Sequence[float]], columns: Sequence[int], unit: str, axis: str, legend: str) -> str:
    """Plot each series' value for each column, on a logarithmic scale. Where two points meet, the first is shown."""
    values = [value for line in series.values() for value in line]
    lowest, span = math.log(min(values)), math.log(max(values) / min(values)) or 1
    cells = [[" "] * len(columns) for _ in range(_HEIGHT)]
    for mark, line in reversed(list(zip(_MARKS, series.values(), strict=False))):
        for column, value in enumerate(line):
            cells[round((math.log(value) - lowest) / span * (_HEIGHT - 1))][column] = mark
    digits = 2 if max(values) < 10 else 1
    lines = [
        f"{math.exp(lowest + span * level / (_HEIGHT - 1)):>7.{digits}f} |{_join_cells(cells[level]).rstrip()}"
        for level in reversed(range(_HEIGHT))
    ]
    names = "  ".join(f"{mark} {name}" for mark, name in zip(_MARKS, series, strict=False))
    axes = [f"{unit:>7} +" + "-" * _COLUMN * len(columns), f"{axis:>8} {_join_cells(columns)}"]
    return "\n".join([*lines, *axes, f"{legend}: {names}"])


def _join_cells(cells: Sequence[object]) -> str:
    return "".join(f"{cell:^{_COLUMN}}" for cell in cells)
