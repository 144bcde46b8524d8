"""Checking that a draft model's token ids mean the same as its target model's."""

from tokenizers import Tokenizer

from treespec.bundle.schema import Manifest
from treespec.errors import TreespecError


def require_same_kind(target: Manifest, drafter: Manifest) -> None:
    """Raise unless both models are autoregressive, or both are diffusion models with the same special tokens."""
    if bool(target.diffusion) != bool(drafter.diffusion):
        one, other = (target, drafter) if target.diffusion else (drafter, target)
        raise TreespecError(
            f"{one.source} is a diffusion model and {other.source} is not, so neither can draft for the other. "
            "Use a drafter of the model's kind."
        )
    if target.diffusion != drafter.diffusion:
        raise TreespecError(
            f"The drafter {drafter.source} has another mask or end token than the model. "
            "Use a drafter with the model's tokenizer."
        )


def find_different_token(target: Tokenizer, drafter: Tokenizer) -> int | None:
    """Return the lowest id that the two tokenizers give different tokens, if there is one.

    Either may have added tokens at ids that the other leaves unused.
    """
    added = target.get_added_tokens_decoder().keys() | drafter.get_added_tokens_decoder().keys()
    for index in range(max(target.get_vocab_size(), drafter.get_vocab_size(), max(added, default=0) + 1)):
        own, other = target.id_to_token(index), drafter.id_to_token(index)
        if own != other and not (index in added and None in (own, other)):
            return index
    return None


def require_same_tokens(target: Tokenizer, drafter: Tokenizer, name: str) -> None:
    """Raise unless both tokenizers give each id the same token. `name` is the drafter's."""
    if (index := find_different_token(target, drafter)) is not None:
        found, wanted = (
            "no token" if each is None else repr(each)
            for each in (drafter.id_to_token(index), target.id_to_token(index))
        )
        raise TreespecError(
            f"The drafter {name} has another vocabulary than the model: its id {index} is {found}, and the model's is "
            f"{wanted}. Use a drafter with the model's tokenizer."
        )
