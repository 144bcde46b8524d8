"""Every failure, in the shape that OpenAI's clients expect."""

import logging

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse

from treespec.errors import ContextOverflowError, OptionError, TreespecError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
_TYPES[503] = _TYPES[500]

logger = logging.getLogger(__name__)


class Refusal(TreespecError):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


HANDLED = (TreespecError, HTTPException, ClientDisconnect, Exception)


def error_body(error: Exception) -> tuple[int, dict[str, object]]:
    """With its status."""
    refusal = _as_refusal(error)
    kind = _TYPES.get(refusal.status, "invalid_request_error")
    message = str(refusal).encode(errors="replace").decode()
    return refusal.status, {"error": {"message": message, "type": kind, "param": refusal.param, "code": refusal.code}}


def error_response(error: Exception) -> JSONResponse:
    status, body = error_body(error)
    return JSONResponse(body, status, {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status))


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, OptionError) and (name := error.option):
        field = "response_format" if name == "schema" else name
        return Refusal(400, f"{field} {error.problem}", param=field)
    if isinstance(error, TreespecError | ClientDisconnect):
        return Refusal(400, str(error), "context_length_exceeded" if isinstance(error, ContextOverflowError) else None)
    if isinstance(error, HTTPException):
        routes = "POST /v1/chat/completions, POST /v1/completions, GET /v1/models and GET /health"
        return Refusal(error.status_code, f"{error.detail}. The routes are {routes}.")
    logger.error("A request failed: %r", error)
    return Refusal(500, "The server failed. Its log has the cause.")
