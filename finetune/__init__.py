"""Teaching a converted model's routers."""

from hf_mod.finetune.training import finetune

__all__ = ["finetune"]
