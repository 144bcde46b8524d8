"""Candidates from the text itself: what followed its last tokens when they occurred before."""

from reference_auto import features
from reference_auto.calibration import OTHER, Evidence
from reference_auto.contexts import extended, mask_of, suffix_mask

_SUFFIXES = [suffix_mask(length) for length in features.MATCH_LENGTHS]
_GAPPED = [mask_of(*range(1, length + 1)) for length in features.GAPPED_LENGTHS]
_PATTERNS = _SUFFIXES + _GAPPED

_Follower = tuple[int, bool, bool]  # a token, whether it followed more than once, and whether the model wrote it


class Matches:
    def __init__(self) -> None:
        self.context = 0
        self.tokens: set[int] = set()
        self._followers: list[dict[int, tuple[_Follower, ...]]] = [{} for _ in _PATTERNS]  # most recent first

    def append(self, token: int, written: bool) -> None:
        context, first_time = self.context, ((token, False, written),)
        for mask, index in zip(_PATTERNS, self._followers, strict=True):
            if earlier := index.get(key := context & mask):
                others = [follower for follower in earlier if follower[0] != token]
                index[key] = ((token, len(others) < len(earlier), written), *others[: features.FOLLOWERS - 1])
            else:
                index[key] = first_time
        self.tokens.add(token)
        self.context = extended(context, token)

    def evidence(self, context: int) -> Evidence:
        """From the longest match and the longest gapped one. `context` may go on past the text, along a draft."""
        evidence: Evidence = []
        longest = self._add_longest(evidence, context, range(len(_SUFFIXES)))
        self._add_longest(evidence, context, range(len(_SUFFIXES), len(_PATTERNS)))
        evidence.append((OTHER, features.OTHER_BY_MATCH + longest))
        return evidence

    def _add_longest(self, evidence: Evidence, context: int, patterns: range) -> int:
        longest = patterns.stop
        followers: tuple[_Follower, ...] = ()
        for pattern in reversed(patterns):  # a longer match implies the shorter ones, and most are short
            if not (found := self._followers[pattern].get(context & _PATTERNS[pattern])):
                break
            longest, followers = pattern, found
        for rank, (token, repeated, written) in enumerate(followers, len(followers) > 1):
            evidence.append((token, features.of_match(longest, rank, repeated, written)))
        return longest
