"""Recording the model's own log-probabilities, before any temperature, penalty or grammar."""

from collections.abc import Callable

from treespec.backends.base import Logits
from treespec.backends.logits import HostLogits
from treespec.core.outputs import Logprob


class Logprobs:
    def __init__(self, num_top: int, bytes_of: Callable[[int], bytes]) -> None:
        self.entries: list[Logprob] = []  # one for each token so far
        self._num_top, self._bytes_of = num_top, bytes_of

    def record(self, output: Logits, row: int, temperature: float, token: int) -> None:
        """Add the entry for a chosen token. `temperature` is the one that `output.logsumexp` was computed at."""
        logits = dict(zip(output.ids[row].tolist(), output.values[row].tolist(), strict=True))
        if temperature == 1:
            total = output.logsumexp(row)
        else:
            total = HostLogits(output.ids[row][None], output.values[row][None], output.full(row)[None], 1).logsumexp(0)
        top = tuple(Logprob(each, self._bytes_of(each), logits[each] - total) for each in list(logits)[: self._num_top])
        own = logits[token] if token in logits else float(output.full(row)[token])
        self.entries.append(Logprob(token, self._bytes_of(token), own - total, top))
