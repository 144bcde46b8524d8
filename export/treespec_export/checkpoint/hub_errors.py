"""What to do when a request to the Hugging Face hub fails: try it again, or say why it failed."""

import logging
import re
import time
from collections.abc import Callable
from typing import TypeVar

from huggingface_hub import errors

from treespec.bundle.hub_names import HubModel
from treespec.bundle.short_names import explain_unknown_name
from treespec.errors import HubUnreachableError, TreespecError
from treespec.utils.files import error_class_for

NO_GGUF_ON_MIRROR = "A mirror may leave out GGUF files. Then get the file elsewhere, and pass its path."

_PAUSES_S = (1, 2, 4)
_LONGEST_PAUSE_S = 60
# The errors for a connection that was dropped. They are named, since the hub's releases differ in their HTTP client.
_DROPPED = ("ReadError", "RemoteProtocolError")

Result = TypeVar("Result")

logger = logging.getLogger("treespec.export")


def with_retries(request: Callable[[], Result]) -> Result:
    """Make a request, and repeat it after a 429, a 5xx or a dropped connection.

    Without a network it fails at once, so that a cached copy serves with no delay.
    """
    for default_pause in _PAUSES_S:
        try:
            return request()
        except Exception as error:
            pause = default_pause if (asked := _retry_after(error)) is None else asked
            if not (_is_busy(error) or type(error).__name__ in _DROPPED) or pause > _LONGEST_PAUSE_S:
                raise
            logger.warning(
                "A request to the Hugging Face hub failed (%s). Trying again in %d s.", _reason(error), pause
            )
        time.sleep(pause)
    return request()


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status of a failed request, or None if no answer came."""
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def explain(model: HubModel, error: Exception) -> TreespecError:
    """Return an error that gives the cause of a failed download and the remedy."""
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
    if isinstance(cause, OSError) and cause.errno and not isinstance(cause, ConnectionError | TimeoutError):
        remedy = "Free some space, or point HF_HOME at another folder."
        return error_class_for(cause)(f"Cannot store {model}: {cause.strerror}. {remedy}")
    if "/" not in model.repository:
        return TreespecError(explain_unknown_name(str(model)))
    return (HubUnreachableError if status_of(cause) is None else TreespecError)(_describe(model, cause))


def _describe(model: HubModel, error: BaseException) -> str:
    status, reason, page = status_of(error), _reason(error), f"https://huggingface.co/{model.repository}"
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"{model} is gated ({reason}). Accept its terms at {page}, then {log_in}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{model.repository} has no branch, tag or commit {model.revision}. See those that it has at {page}."
    if isinstance(error, errors.DisabledRepoError):
        return f"{model} has been disabled on the Hugging Face hub ({reason}). Choose another repository."
    if isinstance(error, errors.RemoteEntryNotFoundError):
        file = str(error.response.url).rpartition("/")[2]
        return f"{model} lacks {file}, which it needs. Its upload may be unfinished, so try again later."
    if status in (401, 403) and re.search("token|credentials", reason, re.IGNORECASE):
        return (
            f"The Hugging Face hub refused your token for {model} ({reason}). Make one that may read it at "
            f"https://huggingface.co/settings/tokens, then {log_in}. A public model needs none."
        )
    if isinstance(error, errors.HFValidationError | errors.RepositoryNotFoundError) or status == 404:
        return (
            f"{model} is neither a folder nor a model that the Hugging Face hub lets you see ({reason}). "
            f"Check the spelling. For a private model, {log_in}."
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"{model} is not cached, and offline mode is on. Unset HF_HUB_OFFLINE, or pass a local folder."
    if _is_busy(error):
        when = f"in {asked} s" if (asked := _retry_after(error)) else "later"
        if status == 429:
            return f"The Hugging Face hub limits your requests for {model} ({reason}). Try again {when}, or {log_in}."
        return f"The Hugging Face hub failed to serve {model} ({reason}). Try again {when}."
    if status:
        return f"The Hugging Face hub refused {model} ({reason}). Check your access at {page}, and any proxy."
    return (
        f"{model} is not cached, and the Hugging Face hub cannot be reached ({reason}). "
        "Check the network connection and try again, or pass a local folder."
    )


def _is_busy(error: BaseException) -> bool:
    return (status := status_of(error) or 0) == 429 or (status >= 500 and status != 501)


def _retry_after(error: BaseException) -> int | None:
    """Return how many seconds the hub asks its client to wait, if it says."""
    if not isinstance(error, errors.HfHubHTTPError):
        return None
    headers = error.response.headers
    asked = re.fullmatch(r"([0-9]{1,9})", headers.get("Retry-After", ""))
    asked = asked or re.search(r"\br=0; *t=([0-9]{1,9})", headers.get("RateLimit", ""))
    return int(asked[1]) if asked else None


def _reason(error: BaseException) -> str:
    """Return the hub's own words for a failure, or else the library's, as one short line."""
    if not isinstance(error, errors.HfHubHTTPError):
        return str(error).partition("\n")[0].rstrip(".") or type(error).__name__
    message = " ".join((error.server_message or "").split())[:300].rstrip(".")
    return f"HTTP {error.response.status_code}" + (f": {message}" if message else "")
