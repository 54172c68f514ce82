"""The routes."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response

from hf_mod.model.errors import MoDError
from hf_mod.serve.access import Access
from hf_mod.serve.errors import ApiError, error_response
from hf_mod.serve.generation import Inbox
from hf_mod.serve.json_limits import parse_body
from hf_mod.serve.limits import Door
from hf_mod.serve.protocol import ChatRequest, CompletionRequest, Detokenize, TokenizeChat, TokenizeText
from hf_mod.serve.replies import ChatReply, CompletionReply
from hf_mod.serve.responses_protocol import ResponsesRequest
from hf_mod.serve.responses_reply import ResponsesReply
from hf_mod.serve.sending import GenerationResponse
from hf_mod.serve.service import Service

TOKENIZE_TOKENS = 32_768  # /tokenize takes a text for so many tokens, even past the context


def build_app(service: Service, access: Access) -> FastAPI:
    app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _no_such_route})
    app.add_middleware(Door, access=access, max_queue=service.max_queue)
    if access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )

    async def answer(http: Request, kind: Any) -> Response:
        loop, arrival = asyncio.get_running_loop(), time.perf_counter()
        return await service.in_worker(_prepare, service, kind, http.scope["body"], loop, arrival)

    @app.post("/v1/chat/completions")
    async def chat_completions(http: Request) -> Response:
        return await answer(http, ChatRequest)

    @app.post("/v1/completions")
    async def completions(http: Request) -> Response:
        return await answer(http, CompletionRequest)

    @app.post("/v1/responses")
    async def responses(http: Request) -> Response:
        return await answer(http, ResponsesRequest)

    @app.post("/tokenize")
    async def tokenize(http: Request) -> Response:
        return await service.in_worker(_tokenize, service, http.scope["body"])

    @app.post("/detokenize")
    async def detokenize(http: Request) -> Response:
        return await service.in_worker(_detokenize, service, http.scope["body"])

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [_model(service)]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        service.check_model(name)
        return JSONResponse(_model(service))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if not service.runtime.is_running:
            raise ApiError(503, "The model is not ready.")
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app


def _read(service: Service, kind: Callable[[dict[str, Any]], Any], body: bytes) -> Any:
    request = kind(parse_body(body))
    service.check_model(request.model)
    return request


def _prepare(service: Service, kind: Any, body: bytes, loop: asyncio.AbstractEventLoop, arrival: float) -> Response:
    request = _read(service, kind.of, body)
    inbox, reply = Inbox(loop, request.stream), ChatReply if kind is ChatRequest else CompletionReply
    if kind is ResponsesRequest:
        generation = service.prepare(request.chat(), inbox, arrival)
        return GenerationResponse(service, generation, ResponsesReply(request, generation, service.name))
    generation = service.prepare(request, inbox, arrival)
    return GenerationResponse(service, generation, reply(request, generation, service.name, service.vocabulary))


def _tokenize(service: Service, body: bytes) -> Response:
    request = _read(service, lambda fields: (TokenizeChat if "messages" in fields else TokenizeText).of(fields), body)
    most = max(TOKENIZE_TOKENS, service.runtime.max_tokens)
    if isinstance(request, TokenizeChat):
        ids = service.encode_chat(request, most)
    else:
        ids = service.encode_text(request.prompt, request.add_special_tokens, most)
    pieces = service.tokenizer.convert_ids_to_tokens(ids) if request.return_token_strs else None
    limit = service.runtime.max_tokens
    return JSONResponse({"count": len(ids), "max_model_len": limit, "tokens": ids, "token_strs": pieces})


def _detokenize(service: Service, body: bytes) -> Response:
    ids, size = _read(service, Detokenize.of, body).tokens, service.runtime.model.config.vocab_size
    if max(ids, default=0) >= size:
        raise MoDError(f"tokens: This model's token ids end at {size - 1}.")
    return JSONResponse({"prompt": service.tokenizer.decode(ids, clean_up_tokenization_spaces=False)})


def _model(service: Service) -> dict[str, Any]:
    described = {"id": service.name, "object": "model", "created": service.created, "owned_by": "hf-mod"}
    return described | {"max_model_len": service.runtime.max_tokens}


async def _no_such_route(http: Request, error: Any) -> Response:
    return error_response(ApiError(error.status_code, f"This server has no {http.method} {http.scope['path'][:100]}."))
