"""The forward pass of each part of a model: the target model, and its block drafter if it has one.

The target model's pass also writes the drafter's KV cache, from the target hidden states. So those states never leave
the device, and committing or truncating the target's tokens does the same to the drafter's.
"""

from collections.abc import Callable

from treespec.bundle.schema import DRAFTER, TARGET, Manifest
from treespec_export.graph.decoder import Decoder, Lowering, Value


def build_part(manifest: Manifest, part: str, lower: Callable[[str], Lowering[Value]]) -> None:
    """Call the operations of one part's forward pass.

    `lower` returns the lowering for a given part. The target model's pass may ask it for the drafter's too.
    """
    decoder, drafter = Decoder(manifest, part, lower(part)), manifest.block_drafter
    normed, target_states = decoder.hidden_states(drafter.taps if drafter and part == TARGET else ())
    if part == TARGET:
        decoder.lowering.compute_logits(normed)
        if drafter:
            Decoder(manifest, DRAFTER, lower(DRAFTER)).store_target_states(target_states)
    else:
        assert drafter
        decoder.lowering.compute_draft_logits(normed, drafter)
