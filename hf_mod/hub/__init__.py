"""Sharing checkpoints on the Hugging Face Hub."""

from hf_mod.hub.upload import push

__all__ = ["push"]
