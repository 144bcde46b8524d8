"""The beam search operation for block drafters, which launches kernels/search.cu for every depth."""

from collections.abc import Iterator
from dataclasses import dataclass

from treespec_trt.driver import Kernel, Launch, blocks_for
from treespec_trt.operation import Call, Tensor

BEAMS, CHILDREN, CANDIDATES = 32, 16, 64  # beams, children listed for each beam, and tokens considered at each depth

_THREADS = 256
_STEP = 32  # an fp16 matrix is padded with zeros to a multiple of this in both dimensions
DEFINES = {"THREADS": _THREADS, "BEAMS": BEAMS, "CHILDREN": CHILDREN, "CANDIDATES": CANDIDATES, "DEAD": "-1e9f"}


def padded(size: int) -> int:
    """Round a dimension of an fp16 matrix up to the size that the kernels need."""
    return blocks_for(size, _STEP) * _STEP


@dataclass(frozen=True)
class BeamSearch:
    """Grow BEAMS paths depth by depth, and list each path's best CHILDREN according to the correction head.

    The inputs are:
    - `request`: the root's token, how many beams to keep, and how many children of each beam may compete;
    - for each depth, the drafter's `hidden` state, and the `top_ids`, `top_logits` and `log_totals` of `TopLogits`;
    - the correction head's embedding `table` and its `readout` matrix;
    - for a GRU head, the padded fp16 matrices `gru_input`, `gru_state` and `mix`;
    - for DFlash 2's selector, the padded fp16 matrix `markov_gate`.

    Beams beyond the requested number get a score of -1e9.
    """

    depth: int
    plain_depths: int  # the number of first depths whose logits the head does not correct
    top: int  # the number of top logits given for each depth
    hidden: int
    vocab: int
    table_width: int
    table_bits: int  # 8 for a packed table, and 32 for an fp32 one
    rank: int  # the width of `readout`
    readout_bits: int
    state: int = 0  # the size of the GRU's state, or 0 for a Markov head
    is_gated: bool = False  # a Markov head's features are multiplied by `markov_gate` times the depth's hidden state
    candidates: int = CANDIDATES  # how many of a depth's best tokens the head chooses among

    def __post_init__(self) -> None:
        if not 1 <= self.candidates <= CANDIDATES:
            raise ValueError(f"a correction head can have 1 to {CANDIDATES} candidates, not {self.candidates}")

    def outputs(self) -> dict[str, Tensor]:
        children, beams = (self.depth, BEAMS, CHILDREN), (self.depth, BEAMS)
        return {
            "ids": Tensor("int32", children),
            "log_probs": Tensor("float32", children),
            "chosen": Tensor("int32", beams),
            "scores": Tensor("float32", beams),
        }

    def launches(self, call: Call) -> Iterator[Launch]:
        search = _Launches(self, call)
        yield search.choose_beams(-1)
        if self.is_gated:
            yield search.compute_gates()
        for depth in range(self.depth):
            if self.state:
                yield from search.step_gru(depth)
            yield search.list_children(depth)
            yield search.choose_beams(depth)


class _Launches:
    """Builds the launches of one search. Its scratch buffers have a row for each beam."""

    def __init__(self, search: BeamSearch, call: Call) -> None:
        self._search, self._call = search, call
        self._embedded_width, self._parents_width = padded(search.table_width), padded(search.state)
        self._joined_width, self._gates_width = padded(search.hidden + search.state), padded(3 * search.state)
        self._embedded, self._parents, self._joined = (
            call.scratch(2 * BEAMS * width) for width in (self._embedded_width, self._parents_width, self._joined_width)
        )
        self._token_gates, self._state_gates, self._mixed = (
            call.scratch(4 * BEAMS * width) for width in (self._gates_width, self._gates_width, padded(search.rank))
        )
        self._markov_gates = call.scratch(4 * search.depth * padded(search.rank) * search.is_gated)

    def compute_gates(self) -> Launch:
        search, stride = self._search, padded(self._search.rank)
        return self._kernel("compute_gates").launch(
            (search.depth, stride // (_THREADS // 32), 1),
            [*self._call.at("hidden", "markov_gate"), self._markov_gates],
            [search.hidden, stride],
        )

    def choose_beams(self, depth: int) -> Launch:
        """Choose the next beams among the children at this depth. A depth of -1 starts the search from the root."""
        search, (request, table) = self._search, self._call.at("request", "table")
        children = self._at_depth(depth, BEAMS * CHILDREN, "ids", "log_probs")
        scores = [*self._at_depth(depth - 1, BEAMS, "scores"), *self._at_depth(depth, BEAMS, "chosen", "scores")]
        states = [self._joined + 2 * search.hidden, self._parents] if search.state else [0, 0]
        table_sizes = [search.table_bits, search.vocab, search.table_width, self._embedded_width]
        return self._kernel("choose_beams").launch(
            (BEAMS, 1, 1),
            [request, *children, *scores, table, self._embedded, *states],
            [*table_sizes, search.state, self._joined_width, self._parents_width],
        )

    def step_gru(self, depth: int) -> Iterator[Launch]:
        """Advance every beam's GRU by its newest token, and mix the new state with this depth's hidden state."""
        search, gates = self._search, [self._token_gates, self._state_gates]
        yield self._multiply(self._embedded, self._embedded_width, "gru_input", self._token_gates, self._gates_width)
        yield self._multiply(self._parents, self._parents_width, "gru_state", self._state_gates, self._gates_width)
        yield self._kernel("step_gru").launch(
            (BEAMS, 1, 1),
            [*gates, self._parents, *self._at_depth(depth, search.hidden, "hidden"), self._joined],
            [search.state, self._gates_width, self._parents_width, search.hidden, self._joined_width],
        )
        if depth >= search.plain_depths:
            yield self._multiply(self._joined, self._joined_width, "mix", self._mixed, padded(search.rank))

    def list_children(self, depth: int) -> Launch:
        search = self._search
        candidates = self._at_depth(depth, search.top, "top_ids", "top_logits") + self._at_depth(depth, 1, "log_totals")
        readout = self._call.at("readout") if depth >= search.plain_depths else [0]
        features = [self._mixed, 0] if search.state else [0, self._embedded]
        features.append(self._markov_gates + 4 * depth * padded(search.rank) if search.is_gated else 0)
        return self._kernel("list_children").launch(
            (BEAMS, 1, 1),
            [*candidates, *readout, *features, *self._at_depth(depth, BEAMS * CHILDREN, "ids", "log_probs")],
            [search.readout_bits, search.vocab, search.rank, padded(search.rank), min(search.candidates, search.top)],
        )

    def _multiply(self, inputs: int, width: int, matrix: str, results: int, outputs: int) -> Launch:
        addresses = [inputs, *self._call.at(matrix), results]
        return self._kernel("half_matmul").launch((outputs // 16, 1, 1), addresses, [width])

    def _at_depth(self, depth: int, words: int, *names: str) -> list[int]:
        """Return the addresses of one depth's data in tensors with `words` for each depth, or null before depth 0."""
        return [address + 4 * words * depth if depth >= 0 else 0 for address in self._call.at(*names)]

    def _kernel(self, name: str) -> Kernel:
        return self._call.device.kernel("search.cu", DEFINES, name, _THREADS)
