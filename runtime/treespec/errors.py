"""The failures that a caller can expect. Each message names the cause and the remedy.

Code that must tell failures apart does so by their class, never by their message.
"""


class TreespecError(Exception):
    """A problem with the model, the input or the machine, as opposed to a bug in treespec."""


class InvalidRequestError(TreespecError):
    """The prompt or the options cannot be served, so sending the same request again would fail again."""


class ContextOverflowError(InvalidRequestError):
    """The prompt leaves no room in the context for a reply."""


class OptionError(InvalidRequestError):
    """The value of one option is wrong.

    The message is the option's name followed by `problem`. The command line and the server spell names differently,
    so each can put its own spelling before `problem`.
    """

    def __init__(self, option: str, problem: str) -> None:
        super().__init__(option, problem)
        self.option, self.problem = option, problem

    def __str__(self) -> str:
        return f"{self.option.replace('_', '-')} {self.problem}"


class BackendError(TreespecError):
    """A backend crashed, could not build or load its graph, or computed wrong results."""


class ResourceError(TreespecError):
    """Memory or disk space ran short. The same work may succeed later."""


class HubUnreachableError(TreespecError):
    """The Hugging Face hub gave no answer, so no other model could be downloaded either."""


class ModelClosedError(TreespecError):
    """A model was used after `close`."""

    def __init__(self, message: str = "This model is closed. Load it again.") -> None:
        super().__init__(message)


class NewerFormatError(TreespecError):
    """A later release wrote this file, so it must be left as it is."""
