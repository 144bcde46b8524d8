"""Prompt lookup: the small drafter that stands in for `auto` where its C++ could not be compiled."""

from collections.abc import Sequence

from treespec.backends.base import Logits
from treespec.core.tree import Source, Tree
from treespec.drafters.base import Draft, Limits, Verification

# For each length of n-gram, longest first: about how often the token that followed it last time follows it again. The
# budget scales these down if they prove too hopeful.
_PROBABILITIES = {6: 0.85, 3: 0.6, 2: 0.4, 1: 0.2}
_LONGEST = max(_PROBABILITIES)


class PromptLookupDrafter:
    """Proposes a chain. Each token is the one that last followed the longest n-gram that the text now ends with."""

    needs_prompt_logits = False

    def begin(self, prompt: Sequence[int], num_cached: int) -> int:
        self._tail: tuple[int, ...] = ()  # the text's last tokens
        self._followers: dict[tuple[int, ...], int] = {}
        self.extend(prompt)
        return num_cached

    def observe_prompt(self, start: int, logits: Logits) -> None:
        pass

    def extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            self._followers |= {self._tail[-length:]: token for length in _PROBABILITIES}
            self._tail = (*self._tail, token)[-_LONGEST:]

    def propose(self, limits: Limits) -> Draft:
        tree, tail = Tree.root(self._tail[-1]), self._tail
        for parent in range(min(limits.nodes, limits.depth)):
            length = next((length for length in _PROBABILITIES if tail[-length:] in self._followers), None)
            if length is None:
                break
            if (probability := tree.probabilities[parent] * _PROBABILITIES[length]) < limits.min_probability:
                break
            tree.add(parent, token := self._followers[tail[-length:]], probability, Source.MATCH)
            tail = (*tail, token)[-_LONGEST:]
        return Draft(tree)

    def observe(self, draft: Draft, verification: Verification) -> None:
        pass

    def close(self) -> None:
        pass
