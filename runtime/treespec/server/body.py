"""Receiving and parsing a request's body, within limits of size and time."""

import asyncio
import json
from typing import Any

from starlette.requests import Request

from treespec.server.errors import ApiError
from treespec.utils.json_limits import MAX_VALUES, check_nesting, count_values

CLIENT_TIMEOUT_S = 60.0  # how long a client may send nothing of its body, or read nothing of its reply
_BODIES_IN_TRANSIT = 32  # the memory for bodies that are still arriving, in bodies of the largest size


class BodyReader:
    """Receives the bodies of all requests, so that it can limit their memory together. Only the event loop uses it."""

    def __init__(self, max_body: int) -> None:
        self._max_body, self._buffered = max_body, 0

    async def read(self, request: Request) -> bytearray:
        """Return a request's body, refusing it as soon as it is over the limit."""
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(CLIENT_TIMEOUT_S) as timeout:
                async for chunk in request.stream():
                    self._check_size(len(body) + len(chunk))
                    # A body that arrives in one piece takes no memory for long, so it is never turned away.
                    if body and chunk and self._buffered > _BODIES_IN_TRANSIT * self._max_body:
                        raise ApiError(429, "Too many large requests are arriving. Try again later.", "queue_full")
                    body += chunk
                    self._buffered += len(chunk)
                    timeout.reschedule(asyncio.get_running_loop().time() + CLIENT_TIMEOUT_S)
        except TimeoutError:
            raise ApiError(408, "The body stopped arriving. Send the request again.") from None
        finally:
            self._buffered -= len(body)
        return body

    def _check_size(self, size: int) -> None:
        if size > self._max_body:
            raise ApiError(
                413, f"The body is over {self._max_body:,} bytes. Shorten it, or raise --max-body.", "body_too_large"
            )


def parse_json(text: str | bytearray, subject: str = "The body") -> Any:
    """Parse a client's JSON. Too many values are refused before they take any memory."""
    try:
        text = text if isinstance(text, str) else text.decode(json.detect_encoding(text), "surrogatepass")
        if count_values(text) > MAX_VALUES:
            raise ApiError(400, f"{subject} has more than the limit of {MAX_VALUES:,} values. Simplify the request.")
        value = json.loads(text)
    except (RecursionError, ValueError) as error:
        raise ApiError(400, f"{subject} is not valid JSON ({error}). Correct the request.") from None
    try:
        check_nesting(value)
    except ValueError as error:
        raise ApiError(400, f"{subject} {error}. Simplify the request.") from None
    return value
