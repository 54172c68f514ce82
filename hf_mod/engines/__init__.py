"""Faster ways to run the model. They are never copied into a checkpoint; importing this package registers them."""

from hf_mod.engines import cpu, cuda  # noqa: F401
