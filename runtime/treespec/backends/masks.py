"""The additive attention masks that graphs of standard ONNX operators take, one for each kind of layer."""

from typing import NamedTuple

import numpy as np

from treespec.bundle.schema import DRAFTER, TARGET, Manifest
from treespec.core.layers import AttentionSpec
from treespec.utils.arrays import Bools, Ints


class MaskSpec(NamedTuple):
    """What a layer hides beyond what the batch's own mask does."""

    window: int = 0  # as in `AttentionSpec`
    hides_later: bool = False  # no token attends to a later slot. Only a block drafter's own mask would allow that
    # These three are as in `AttentionSpec`.
    skips_first: bool = False
    window_from_root: bool = False
    committed_only: bool = False

    def input_name(self, part: str) -> str:
        """Return the mask's name in the graph. A part's layers agree on all that the name leaves out."""
        return f"{part}{'causal_' * self.hides_later}{'window_' * bool(self.window)}mask"

    def hides(self, positions: Ints, attended: Ints, committed: Ints | int) -> Bools:
        """Tell which slots, at the positions `attended`, are hidden from the tokens at `positions`: [tokens, slots].

        `committed` counts the committed tokens, once for all tokens or for each.
        """
        distances, from_root = positions[:, None] - attended, np.reshape(committed, (-1, 1)) - attended
        hidden = np.zeros(distances.shape, np.bool_)
        if self.window:
            hidden |= (from_root if self.window_from_root else np.abs(distances)) >= self.window
        if self.committed_only:
            hidden |= from_root <= 0
        if self.hides_later:
            hidden |= distances < 0
        if self.skips_first:
            hidden |= (attended == 0) & (distances > 0)
        return hidden


def mask_spec(manifest: Manifest, part: str, attention: AttentionSpec) -> MaskSpec:
    """Return the mask of one of a part's layers."""
    is_block = part == DRAFTER and manifest.block_drafter is not None
    return MaskSpec(
        attention.window,
        is_block and attention.causal,
        attention.skips_first,
        attention.window_from_root,
        attention.committed_only,
    )


def mask_specs(manifest: Manifest, part: str) -> dict[str, MaskSpec]:
    """Return the masks that a part's graph may take, by name."""
    drafter = manifest.drafter_part
    if part == TARGET:
        specs = [MaskSpec(), MaskSpec(manifest.window or 0)]
    elif drafter and drafter.layers:
        specs = [mask_spec(manifest, part, layer.attention) for layer in drafter.layers if layer.attention]
    else:  # a block drafter of the first release
        specs = [MaskSpec()]
    return {spec.input_name(part): spec for spec in specs}
