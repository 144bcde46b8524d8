"""Telling from a tensor's name which part of a checkpoint it belongs to."""

import re

# The modules that turn images and sound into embeddings.
ENCODER_PREFIXES = (
    *("vision_tower.", "multi_modal_projector.", "visual.", "embed_vision.", "vision_embedder."),
    *("audio_tower.", "embed_audio."),
)
MTP_PREFIX = "mtp."


def name_in_text_model(name: str) -> str:
    """Return a tensor's name without the prefixes that differ between a model's classes, such as `model.`."""
    return re.sub(r"^(?:model\.|language_model\.)+", "", name)


def is_encoder(name: str) -> bool:
    return name_in_text_model(name).startswith(ENCODER_PREFIXES)


def is_mtp(name: str) -> bool:
    return name_in_text_model(name).startswith(MTP_PREFIX)
