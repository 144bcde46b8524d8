"""The limits on nested data from outside, which are checked before anything recurses into it."""

import math
from collections.abc import Mapping

MAX_DEPTH = 100
MAX_VALUES = 250_000


def check_nesting(
    value: object, max_characters: float = math.inf, max_depth: int = MAX_DEPTH, max_values: float = MAX_VALUES
) -> None:
    """Raise a ValueError, which completes "The value ...", if nested dicts and lists are past the limits."""
    level, count, characters = [value], 1, 0
    for _ in range(max_depth + 1):
        below: list[object] = []
        for each in level:
            if isinstance(each, str):
                characters += len(each)
            elif isinstance(each, list | tuple | Mapping):
                if (count := count + len(each)) > max_values:
                    raise ValueError(f"has more than the limit of {max_values:,} values")
                below += [*each, *each.values()] if isinstance(each, Mapping) else each
        if characters > max_characters:
            raise ValueError(f"is longer than the limit of {max_characters:,} characters")
        if not (level := below):
            return
    raise ValueError(f"is nested deeper than the limit of {max_depth} levels")


def count_values(text: str) -> int:
    """Count the values in JSON text, roughly, without parsing it. Parsed, each would take up to 100 bytes."""
    # Without these two escapes, every quote begins or ends a string. An object's entry has up to two strings.
    pieces = text.replace("\\\\", "").replace('\\"', "").split('"', 4 * MAX_VALUES)
    structure = "".join(pieces[::2])
    return max(len(pieces) // 4 + 1, structure.count(","), sum(map(structure.count, "[{")))
