"""Refusing a drafter that was made for another model."""

from typing import NoReturn

from treespec.bundle.schema import ModelDims
from treespec.errors import TreespecError


def refuse_misfit(source: str, key: str, found: object, problem: str) -> NoReturn:
    raise TreespecError(
        f"The drafter {source} does not fit the model: its {key} is {found}, and {problem}. "
        "Use a drafter that was trained for this model."
    )


def require_same_sizes(source: str, hidden_key: str, hidden: int, vocab: int, target: ModelDims) -> None:
    """Raise unless the target has the width and the vocabulary that the drafter expects."""
    if hidden != target.hidden:
        refuse_misfit(source, hidden_key, hidden, f"the model's width is {target.hidden}")
    if vocab != target.vocab:
        refuse_misfit(source, "vocab_size", vocab, f"the model's vocabulary has {target.vocab} tokens")
