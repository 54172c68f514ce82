"""Errors in OpenAI's shape."""

import re
from typing import Any

from starlette.responses import JSONResponse

from hf_mod.model.errors import MoDError

RETRY_AFTER = {"Retry-After": "1"}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_FIELD = re.compile(r"([a-z_][\w.]*)( \(.*?\))?: ")  # as a message that names a field begins


class ApiError(MoDError):
    """A plain `MoDError` is a 400."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the `error` object. A fault of our own shows only its class, as its text may quote a prompt."""
    if not isinstance(error, MoDError):
        error = ApiError(500, f"The server failed on this request ({type(error).__name__}). Its log has the details.")
    status, code = (error.status, error.code) if isinstance(error, ApiError) else (400, None)
    message = str(error)[:1000].encode(errors="backslashreplace").decode()
    kind = _TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    field = _FIELD.match(message)
    return status, {"message": message, "type": kind, "param": field and field[1], "code": code}


def error_response(error: Exception) -> JSONResponse:
    status, body = describe(error)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: RETRY_AFTER, 503: RETRY_AFTER}.get(status)
    return JSONResponse({"error": body}, status, headers)
