"""The pass of each part of a model: the target, and its block drafter if it has one.

The target's pass also writes the drafter's cache, from the hidden states that the drafter taps. So the taps never
leave the device, and whatever keeps or rewinds the target's rows does the same to the drafter's.
"""

from collections.abc import Callable

from treespec.bundle.manifest import DRAFTER, TARGET, Manifest
from treespec_export.graph.decoder import Decoder, Lowering, Value


def build_part(manifest: Manifest, part: str, lower: Callable[[str], Lowering[Value]]) -> None:
    """Call the operations of one pass. `lower` gives the lowering of a part; the target's pass may need both parts'."""
    decoder, drafter = Decoder(manifest, part, lower(part)), manifest.block_drafter
    normed, taps = decoder.hidden_states(drafter.taps if drafter and part == TARGET else ())
    if part == TARGET:
        decoder.lowering.score(normed)
        if drafter:
            Decoder(manifest, DRAFTER, lower(DRAFTER)).store_taps(taps)
    else:
        assert drafter
        decoder.lowering.score_block(normed, drafter)
