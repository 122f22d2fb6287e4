"""Reports errors with OpenAI's statuses, codes and body."""

import logging

from langchain_core import exceptions
from starlette.exceptions import HTTPException

from .shapes import Json

_log = logging.getLogger("langchain_localllm.server")


class UnknownModelError(Exception):
    """A request names a model that the server does not offer."""


class ShutdownError(Exception):
    """The server is stopping, and has ended the request."""


# Each error's status and OpenAI code. Clients retry 429, and 500 and above.
_STATUSES: dict[type[Exception], tuple[int, str | None]] = {
    exceptions.ContextOverflowError: (400, "context_length_exceeded"),
    exceptions.ModelInvalidRequestError: (400, None),
    UnknownModelError: (404, "model_not_found"),
    exceptions.OutputParserException: (422, "invalid_model_output"),
    exceptions.ModelRateLimitError: (429, "rate_limit_exceeded"),
    ShutdownError: (503, "server_shutting_down"),
    exceptions.ModelTimeoutError: (504, "timeout"),
    exceptions.ModelError: (500, None),
}


def status_of(error: BaseException) -> int:
    return (_status_and_code(error) or (500, None))[0]


def error_body(error: Exception) -> Json:
    """Return an error in OpenAI's shape. One that we did not expect is logged, and not shown."""
    known, message = _status_and_code(error), str(error)
    if isinstance(error, HTTPException):
        message = error.detail
    elif isinstance(error, exceptions.ContextOverflowError):
        # ChatOpenAI detects an overflow by these two phrases, in a response and in a stream.
        message = f"The prompt is too long, or the reply exceeds the context window. {message}"
    elif known is None:
        _log.error("A request failed", exc_info=error)
        message = "The request failed. The server's log has the cause."
    status, code = known or (500, None)
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def load_error(name: str, cause: Exception) -> exceptions.ModelError:
    """Log a failed load, and return the error for those who waited for it."""
    is_explained = isinstance(cause, exceptions.ModelError | ValueError | ImportError)
    _log.error("%s cannot be loaded: %s", name, cause, exc_info=None if is_explained else cause)
    reason = str(cause) if is_explained else "The server's log has the cause."
    if isinstance(cause, exceptions.ModelConnectionError):
        reason = "Its files are not all cached, and the server downloads none. Run `localllm pull`."
    # A client retries a 500, which would repeat a load that was refused for good.
    is_refused = isinstance(cause, exceptions.ModelInvalidRequestError)
    kind = exceptions.ModelInvalidRequestError if is_refused else exceptions.ModelError
    return kind(f"{name} cannot be loaded. {reason}")


def _status_and_code(error: BaseException) -> tuple[int, str | None] | None:
    if isinstance(error, HTTPException):
        return error.status_code, None
    return next((found for kind, found in _STATUSES.items() if isinstance(error, kind)), None)
