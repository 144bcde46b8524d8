"""The features that `--tree auto` weighs, numbered for `Calibration`.

A bundle's warm table stores a weight under each number, so the numbering is part of its format.
"""

from bisect import bisect

from treespec.core.tree import Source

MATCH_LENGTHS = (16, 10, 6, 4, 3, 2, 1)
GAPPED_LENGTHS = (4, 2)  # matches that end one token back, for a copy that goes on after a changed word
FOLLOWERS = 3  # of one match, the most recent first
ROW_ORDERS = (3, 2, 1, 0)  # tokens in the key of a recycled row

_COUNT_EDGES = (2, 4, 16)
SHARE_EDGES = (0.01, 0.025, 0.05, 0.1, 0.2, 0.35, 0.5, 0.7, 0.9)

_PER_MATCH = (FOLLOWERS + 1) * 4
_PER_COUNT = len(SHARE_EDGES) + 1
_PER_ORDER = (len(_COUNT_EDGES) + 1) * _PER_COUNT

IN_TEXT = 0  # the token occurs somewhere in the text
OTHER_BIAS = 1  # evidence for OTHER, always present
OTHER_BY_MATCH = 2  # the same, plus the index of the longest match, or their number if there is none
_MATCHES = OTHER_BY_MATCH + len(MATCH_LENGTHS) + 1
RECYCLED = _MATCHES + (len(MATCH_LENGTHS) + len(GAPPED_LENGTHS)) * _PER_MATCH
WARM = RECYCLED + len(ROW_ORDERS) * _PER_ORDER
COUNT = WARM + len(ROW_ORDERS) * _PER_ORDER


def of_match(pattern: int, rank: int, repeated: bool, written: bool) -> int:
    """`pattern` indexes the lengths, then the gapped ones. `rank` is 0 for an only follower, and else counts from 1."""
    return _MATCHES + pattern * _PER_MATCH + rank * 4 + repeated * 2 + written


def of_average(table: int, order_index: int, rows: int) -> int:
    """The feature of the smallest share in an average of that many rows. Larger shares follow, by SHARE_EDGES."""
    return table + order_index * _PER_ORDER + bisect(_COUNT_EDGES, rows) * _PER_COUNT


def source_of(feature: int) -> int:
    if feature < _MATCHES:
        return 0
    return Source.MATCH if feature < RECYCLED else Source.RECYCLED if feature < WARM else Source.WARM


def initial_weights() -> list[float]:
    """Longer matches and larger shares count for more. It is a starting point that calibration soon leaves."""
    weights = [0.0] * COUNT
    weights[OTHER_BIAS] = 2.0
    for pattern, length in enumerate(MATCH_LENGTHS):
        first = of_match(pattern, 0, False, False)
        weights[first : first + _PER_MATCH] = [length**0.5 - 0.5] * _PER_MATCH
    weights[RECYCLED:] = [-0.5 + 0.2 * (feature % _PER_COUNT) for feature in range(COUNT - RECYCLED)]
    return weights
