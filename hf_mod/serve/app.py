"""Transformers' application and its runner, put together in one process around a model that is already loaded."""

import math
import queue
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.cli.serving.model_manager import EngineClient, ModelManager
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import CBGenerateRunner, GenerationState, canonical_model_id

from hf_mod.model.modeling_mod import MoDForCausalLM
from hf_mod.serve.handlers import Chat, Completion, Endpoint

ROUTES = "/v1/chat/completions", "/v1/completions", "/v1/models", "/health"  # the others would load or unload models


class _Runner(CBGenerateRunner):
    """It stands in for the queue to a model's process, too."""

    def put(self, message: tuple[Any, ...]) -> None:
        method, request, *arguments = message
        try:
            getattr(self, method)(request, *arguments)
        except ValueError as error:
            self.active_requests.pop(request, None)
            self.send_results([], [], [(request, error)])

    def _build_continuous_batching_kwargs(self, generation_kwargs: dict[str, Any]) -> dict[str, Any]:
        return generation_kwargs


@contextmanager
def build_app(name: str, model: MoDForCausalLM, tokenizer: Any, cache_tokens: int | None = None) -> Iterator[FastAPI]:
    """The model answers in a thread of its own, which ends with this context."""
    defaults, results = model.generation_config, queue.Queue[Any]()
    model.generation_config = GenerationConfig(do_sample=False)  # each request brings its own logits processors
    batching = ContinuousBatchingConfig()
    batching.num_blocks = cache_tokens and math.ceil(cache_tokens / batching.page_size)
    runner = _Runner(model, tokenizer, lambda *sent: results.put(sent), batching)
    loader = SimpleNamespace(load_config=lambda _: (model.config, defaults), load_processor=lambda _: tokenizer)
    state = GenerationState(continuous_batching=True)
    models, client = ModelManager(loader, state), EngineClient(name, loader, state, connection=(runner, results, 0))
    try:
        models.force_model, models.engines = name, {canonical_model_id(name): client}
        room = min(model.config.max_position_embeddings, runner.manager.batch_processor.cache.max_single_request_tokens)
        endpoints = (Endpoint(handler, models, model, room) for handler in (Chat, Completion))
        app = build_server(models, *endpoints, None, None, None)
        app.router.routes = [route for route in app.router.routes if getattr(route, "path", None) in ROUTES]
        app.add_exception_handler(ValueError, _refuse)
        app.add_exception_handler(RequestValidationError, _refuse)
        app.state.runner = runner
        yield app
    finally:
        runner.manager.stop(hard_stop=True)
        # The two threads that pass results on end on these signs alone.
        client._loop = None
        client._shutdown_requested.set()
        runner.manager.background_thread_status.record_fatal_error(RuntimeError("The server has stopped."))


def _refuse(request: Any, error: Exception) -> JSONResponse:
    message = "The body must be a JSON object." if isinstance(error, RequestValidationError) else str(error)
    message = message.encode(errors="backslashreplace").decode()
    return JSONResponse({"error": {"message": message, "type": "invalid_request_error"}}, status_code=400)
