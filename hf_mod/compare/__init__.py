"""The dense model's answers beside the routed model's."""

from ._compare import compare

__all__ = ["compare"]
