"""The failures that a caller can expect. Each message names the cause and the remedy."""


class TreespecError(Exception):
    """A problem with the model, the input or the machine, as opposed to a fault in treespec."""


class ContextOverflowError(TreespecError):
    """The prompt leaves no room in the context for a reply."""


class OptionError(TreespecError):
    """The value of one option is at fault."""

    def __init__(self, message: str, option: str | None = None) -> None:
        super().__init__(message)
        self.option = option


class NewerFormatError(TreespecError):
    """A later release wrote this file, so it must be left as it is."""
