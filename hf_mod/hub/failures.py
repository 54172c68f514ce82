"""What a failed request means. The client reports over HTTP, Git LFS and Xet in three different ways."""

import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from json import JSONDecodeError
from typing import Any, NamedTuple

from huggingface_hub.errors import HfHubHTTPError, HTTPError
from huggingface_hub.utils import parse_ratelimit_headers

ERRORS = HTTPError, OSError, ValueError, RuntimeError
RATE_LIMIT = 429
_PASSING = 408, RATE_LIMIT, 500, 502, 503, 504
_XET_STATUS = re.compile(r"HTTP status \w+ error \((\d{3}) ([^)]*)\)")  # Xet's errors carry only text


class Failure(NamedTuple):
    status: int | None
    message: str  # the server's own words, where there are any
    passing: bool  # whether the same request may succeed later
    wait: float | None = None  # seconds, if the server has said how long


def read_failure(error: BaseException) -> Failure:
    if isinstance(error, HfHubHTTPError):
        response = error.response
        message = error.server_message or response.reason_phrase
        return Failure(response.status_code, message, response.status_code in _PASSING, _wait(response.headers))
    if isinstance(error, JSONDecodeError):  # the client parses the answer to a validation before it reads the status
        return Failure(None, "the answer was an error page", True)
    if found := _XET_STATUS.search(str(error)):
        return Failure(int(found[1]), f"{found[2]}, from Xet storage", int(found[1]) in _PASSING)
    unanswered = isinstance(error, HTTPError) or type(error) in (ConnectionError, TimeoutError)  # not offline mode's
    if unanswered or error.__cause__ is None:
        return Failure(None, str(error) or type(error).__name__, unanswered)
    return read_failure(error.__cause__)


def _wait(headers: Any) -> float | None:
    if (limit := parse_ratelimit_headers(headers)) and not limit.remaining:
        return limit.reset_in_seconds
    after = headers.get("Retry-After", "").strip()
    try:
        return int(after) if after.isdigit() else (parsedate_to_datetime(after) - datetime.now(UTC)).total_seconds()
    except (ValueError, TypeError):  # none, or not a date with a time zone
        return None
