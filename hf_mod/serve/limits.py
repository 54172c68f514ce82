"""The door: each request is admitted or refused before its body is read, and leaves one line in the log."""

import asyncio
import sys
import time
import traceback

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hf_mod.model.errors import MoDError
from hf_mod.serve.access import Access
from hf_mod.serve.errors import ApiError, error_response
from hf_mod.terminal.escaping import inert

BODY_BYTES = 8 << 20
ALL_BODY_BYTES = 256 << 20  # of all the requests that are held
BODY_SECONDS = 60
PROBES = "/health", "/metrics"  # polled, so they are logged only when they are refused


class Door:
    """ASGI middleware. It leaves the body in the scope, and logs the `summary` that a route leaves there."""

    def __init__(self, app: ASGIApp, access: Access, max_queue: int) -> None:
        self.app, self.access, self.max_queue = app, access, max_queue
        self.requests = self.bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        started, status, summary = time.monotonic(), 0, scope.setdefault("summary", {})

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._admit(scope, receive, noting_status)
        except Exception as error:
            if not isinstance(error, MoDError):
                traceback.print_exception(error)
            if not status:
                await error_response(error)(scope, receive, noting_status)
        if scope["path"] not in PROBES or 400 <= status < 500:
            line = f"{time.strftime('%F %T')} {scope['method']} {scope['path'][:100]} {status or 499}"
            details = "".join(f" {name}={value}" for name, value in summary.items())
            print(inert(f"{line} {time.monotonic() - started:.3f}s{details}"), file=sys.stderr, flush=True)

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        self.access.check_site(headers)
        if scope["path"] != "/health":
            self.access.check_key(headers)
        if scope["method"] != "POST":
            return await self.app(scope, receive, send)
        declared = BODY_BYTES if "transfer-encoding" in headers else int(headers.get("content-length", 0))
        _check_size(declared)
        if self.requests >= self.max_queue or self.bytes + declared > ALL_BODY_BYTES:
            raise queue_full()
        self.requests, self.bytes = self.requests + 1, self.bytes + declared
        try:
            scope["body"] = await _read(receive)
            self.bytes, declared = self.bytes - declared + len(scope["body"]), len(scope["body"])
            await self.app(scope, receive, send)
        finally:
            self.requests, self.bytes = self.requests - 1, self.bytes - declared


def queue_full() -> ApiError:
    return ApiError(429, "The server's queue is full. Try again shortly.", "rate_limit_exceeded")


def _check_size(size: int) -> None:
    if size > BODY_BYTES:
        raise ApiError(413, f"The body is larger than the {BODY_BYTES >> 20} MiB that this server takes.")


async def _read(receive: Receive) -> bytes:
    body, more = bytearray(), True
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while more:
                if (message := await receive())["type"] == "http.disconnect":
                    raise ApiError(499, "The client left.")
                body += message.get("body", b"")
                _check_size(len(body))
                more = message.get("more_body", False)
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {BODY_SECONDS} seconds.") from None
    return bytes(body)
