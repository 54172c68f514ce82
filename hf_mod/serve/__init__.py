"""OpenAI's API, as FastAPI routes over the runtime."""

from hf_mod.serve.server import serve

__all__ = ["serve"]
