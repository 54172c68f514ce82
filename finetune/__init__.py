"""Training a converted model."""

from hf_mod.finetune.training import finetune

__all__ = ["finetune"]
