"""Checking the request to serve, loading the model, and listening."""

import socket
from importlib.util import find_spec
from typing import Any

from hf_mod.checkpoint.arguments import check_count
from hf_mod.checkpoint.configs import routed_config
from hf_mod.checkpoint.loading import routed_model
from hf_mod.checkpoint.names import Name
from hf_mod.checkpoint.text import load_tokenizer
from hf_mod.model.errors import MoDError
from hf_mod.quantize import check_method, quantized
from hf_mod.terminal.progress import note


def serve(
    model: Name,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    budget: float | None = None,
    prompt_budget: float | None = None,
    hold_budget: bool | None = None,
    cache_tokens: int | None = None,
    device: str | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    engine: str | None = None,
) -> None:
    """Serve this model until the process is interrupted. The budgets are for requests that name none.

    `cache_tokens` is the size of the paged cache, which all running requests share. A `port` of 0 takes any free one.
    """
    if not all(map(find_spec, ("fastapi", "openai", "uvicorn"))):
        raise MoDError('Serving needs the "serve" extra. In a clone, run: pip install ".[serve]"')
    import uvicorn

    from hf_mod.serve.app import build_app

    check_method(quantize)
    if cache_tokens is not None:
        check_count("--cache-tokens", cache_tokens)
    routed_config(model, budget, None, prompt_budget)
    tokenizer = load_tokenizer(model)
    with _listening(host, port) as listener:
        routed: Any = routed_model(model, budget, device, dtype, hold_budget, None, engine, prompt_budget)
        routed = routed if quantize is None else quantized(routed, quantize)
        with build_app(str(model), routed, tokenizer, cache_tokens) as app:
            shown = f"[{host}]" if ":" in host else host
            note(f"Serving {model} at http://{shown}:{listener.getsockname()[1]}/v1")
            uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5)).run([listener])


def _listening(host: str, port: int) -> socket.socket:
    """Before the model is loaded, so that a port in use is found at once."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise MoDError(f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port.") from None
