"""Starting from a config alone."""

from dataclasses import replace
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from hf_mod.checkpoint.configs import read_config, routed_config
from hf_mod.checkpoint.names import Name
from hf_mod.checkpoint.source.model import Source
from hf_mod.finetune.settings import Settings
from hf_mod.model.configuration_mod import ROUTING_FIELDS, MoDConfig
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM

RATE_TIMES_WIDTH = 0.3  # Adam's best rate is about inversely proportional to the width
ROUTING_SHARE = 0.25  # of the backbone's rate


def fresh_config(model: Name, settings: Settings) -> MoDConfig:
    """A routed `model` keeps its routing, unless a preset is named. At budget 1.0 the result is a dense model."""
    fields: dict[str, Any] = {"preset": settings.preset or "paper"}
    if read_config(model)["model_type"] != MoDConfig.model_type:
        backbone = Source(model).config
    else:
        own = routed_config(model, None)
        backbone = own.text_config
        if settings.preset is None:
            plain = MoDConfig(text_config=backbone, preset=own.preset)  # its defaults give way to new settings
            names = *ROUTING_FIELDS, "capacity", "hold_budget", *(["budget"] if own.is_calibrated else [])
            fields = {name: getattr(own, name) for name in names if getattr(own, name) != getattr(plain, name)}
            fields["preset"] = own.preset
    fields |= (settings.routing or {}) | settings.amount
    dense = fields.get("budget") == 1
    return MoDConfig(text_config=backbone, **fields | ({"budgets": [1.0]} if dense else {"from_scratch": True}))


def fresh_model(config: MoDConfig, seed: int) -> MoDForCausalLM:
    """In float32 on the CPU, so that a seed gives the same weights on every machine and process."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False).eval()


def with_defaults(settings: Settings, config: MoDConfig) -> Settings:
    """A model that has no dense original learns from the text by default. It can distil only from a reference."""
    untaught = not settings.has_original(config)
    if untaught and settings.reference is None and settings.lm_weight not in (None, 1):
        raise MoDError("A model from scratch has no dense original to imitate. Use --lm-weight 1, or add --reference.")
    if untaught and settings.data is None and settings.reference is None:
        raise MoDError("A model from scratch has no dense original to sample text from. Add --data.")
    if untaught and settings.prompt_budget is not None:
        raise MoDError("A prompt's routers imitate a dense original, and a model from scratch has none.")
    if untaught and settings.mix:
        raise MoDError("A model from scratch has no dense original to write synthetic text. Leave out --mix.")
    if settings.lm_weight is None:
        settings = replace(settings, lm_weight=float(untaught))
    if not settings.from_scratch:
        return settings
    rate = settings.backbone_rate or float(f"{RATE_TIMES_WIDTH / config.hidden_size:.2g}")
    if config.is_calibrated:
        settings = replace(settings, learning_rate=settings.learning_rate or ROUTING_SHARE * rate)
    elif settings.learning_rate is not None:
        raise MoDError("--learning-rate is the routers' rate, and at budget 1.0 none trains. Use --backbone-rate.")
    return replace(settings, backbone_rate=rate)
