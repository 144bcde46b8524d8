"""Tiny models with sliding layers, whose rings have 384 slots."""

from checkpoints import make_checkpoint, quick_export
from gemma4_checkpoints import make_gemma4
from gpt_oss_checkpoints import make_gpt_oss

CONTEXT, RING = 2048, 384
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
# Gemma 2's window is the largest that such a ring takes.
_CHANGES = {
    "gemma2": _ALTERNATING | {"sliding_window": 64},
    "gemma3_text": _ALTERNATING | {"sliding_window": 45},
    "mistral": {"sliding_window": 33},
}


def export_ring_model(folder, family):
    if family in _CHANGES:
        make_checkpoint(folder, family, max_position_embeddings=CONTEXT, **_CHANGES[family])
    else:
        {"gemma4": make_gemma4, "gpt_oss": make_gpt_oss}[family](folder)
    return quick_export(folder, "int8")
