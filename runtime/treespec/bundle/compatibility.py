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


def require_same_tokens(target: Tokenizer, drafter: Tokenizer, name: str) -> None:
    """Raise unless both tokenizers give each id the same token. `name` is the drafter's.

    Either may have added tokens at ids that the other leaves unused.
    """
    own, other = ({index: token for token, index in each.get_vocab().items()} for each in (target, drafter))
    added = target.get_added_tokens_decoder().keys() | drafter.get_added_tokens_decoder().keys()
    differing = {index for index, _ in own.items() ^ other.items()} - (added - (own.keys() & other.keys()))
    if differing:
        index = min(differing)
        found, wanted = (repr(tokens[index]) if index in tokens else "no token" for tokens in (other, own))
        raise TreespecError(
            f"The drafter {name} has another vocabulary than the model: its id {index} is {found}, and the model's is "
            f"{wanted}. Use a drafter with the model's tokenizer."
        )
