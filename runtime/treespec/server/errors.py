"""Turning any failure into an HTTP status, and a body in the shape that OpenAI's clients expect."""

import logging

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from treespec.errors import InvalidRequestError, OptionError, ResourceError, TreespecError

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}

logger = logging.getLogger(__name__)


class ApiError(TreespecError):
    """A failure with its HTTP status, and with the `code` and `param` of OpenAI's error object."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


HANDLED = (TreespecError, HTTPException, ClientDisconnect, Exception)


def error_body(error: BaseException) -> tuple[int, dict[str, object]]:
    """Return the status and the JSON body that report this failure."""
    failure = _classify(error)
    kind = _TYPES.get(failure.status, "invalid_request_error")
    message = str(failure).encode(errors="replace").decode()
    return failure.status, {"error": {"message": message, "type": kind, "param": failure.param, "code": failure.code}}


def error_response(error: BaseException) -> JSONResponse:
    status, body = error_body(error)
    return JSONResponse(body, status, _HEADERS.get(status))


def _classify(error: BaseException) -> ApiError:
    """Choose the status. Only a fault of the request gets a 4xx, since clients retry a 5xx and give up on a 4xx."""
    match error:
        case ApiError():
            return error
        case OptionError():
            field = "response_format" if error.option == "schema" else error.option
            return ApiError(400, f"{field} {error.problem}", param=field)
        case InvalidRequestError() | ClientDisconnect():
            return ApiError(400, str(error))
        case HTTPException():
            routes = "POST /v1/chat/completions, POST /v1/completions, GET /v1/models and GET /health"
            return ApiError(error.status_code, f"{error.detail}. The routes are {routes}.")
        case TreespecError():
            logger.error("A request failed. %s", error)
            return ApiError(503 if isinstance(error, ResourceError) else 500, str(error))
    logger.error("A request failed: %r", error)
    if isinstance(error, MemoryError):
        return ApiError(503, "The server is out of memory. Try again later.")
    return ApiError(500, "The server failed. Its log has the cause.")
