"""Banning the tokens that a checkpoint lists as `suppress_tokens`.

Gemma 4 12B needs that, or else it writes the markers of images and sound into its text. The ban holds at every token of
every reply, so it reads the logits of the whole vocabulary only where it could change the choice.
"""

from dataclasses import dataclass

from treespec.backends.base import Logits
from treespec.backends.logits import HostLogits
from treespec.core.option_specs import MAX_BIAS
from treespec.utils.arrays import Floats, Ints


def suppress(output: Logits, row: int, tokens: list[int], temperature: float, top: int | None) -> tuple[Logits, int]:
    """Return logits in which these tokens are banned, and the row there. The choice needs only the `top` best."""
    banned = _BannedInTail(output, tokens)
    if set(tokens).isdisjoint(output.ids[row, :top].tolist()):
        return banned, row
    return HostLogits.of_row(banned.full(row), temperature), 0


@dataclass(frozen=True, slots=True)
class _BannedInTail:
    """Logits whose top ones hold no banned token. The little weight that those have still counts towards top-p."""

    output: Logits
    tokens: list[int]

    @property
    def ids(self) -> Ints:
        return self.output.ids

    @property
    def values(self) -> Floats:
        return self.output.values

    def logsumexp(self, row: int) -> float:
        return self.output.logsumexp(row)

    def full(self, row: int) -> Floats:
        logits = self.output.full(row).copy()
        logits[self.tokens] -= MAX_BIAS
        return logits
