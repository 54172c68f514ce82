"""An OpenAI-compatible endpoint: Transformers' server and scheduler, around one routed model."""

from hf_mod.serve.server import serve

__all__ = ["serve"]
