"""Running a request for as long as its client listens, and sending its reply."""

import asyncio
import traceback

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hf_mod.model.errors import MoDError
from hf_mod.serve.errors import ApiError, describe
from hf_mod.serve.generation import Generation
from hf_mod.serve.replies import Reply, to_json
from hf_mod.serve.service import Service

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the events back
]


class GenerationResponse(Response):
    def __init__(self, service: Service, generation: Generation, reply: Reply) -> None:
        super().__init__()
        self.service, self.generation, self.reply = service, generation, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation, summary = self.generation, scope["summary"]
        summary["id"] = self.reply.id
        with self.service.running(generation):
            watcher = asyncio.create_task(self._watch(receive))
            try:
                await (self._stream(send, summary) if generation.inbox.stream else self._whole(scope, receive, send))
            finally:
                watcher.cancel()
                usage = generation.usage()
                summary |= {name: usage[name] for name in ("prompt_tokens", "completion_tokens")}
                summary |= usage["prompt_tokens_details"]
                summary["finish"] = ",".join(sorted({each.finish_reason or "abort" for each in generation.choices}))
                summary |= {name: f"{share:.3f}" for name, share in generation.budgets.items() if share is not None}

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.generation.abort(ApiError(499, "The client left."))

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        async for _ in self.generation.deltas():
            pass
        await Response(await asyncio.to_thread(self._body), media_type="application/json")(scope, receive, send)

    def _body(self) -> str:
        self.generation.measure()
        return to_json(self.reply.whole())

    async def _stream(self, send: Send, summary: dict[str, object]) -> None:
        async def write(events: str, more: bool = True) -> None:
            if events:
                await send({"type": "http.response.body", "body": events.encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            await write(self.reply.opening())
            async for delta in self.generation.deltas():
                await write(self.reply.events(delta))
            await asyncio.to_thread(self.generation.measure)  # not in a worker, which slow requests can all hold
            ending = self.reply.closing()
        except Exception as error:
            if not isinstance(error, MoDError):
                traceback.print_exception(error)
            summary["error"], described = describe(error)
            ending = self.reply.failure(described)
        await write(ending + "data: [DONE]\n\n", more=False)
