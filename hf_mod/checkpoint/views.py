"""A second handle on a model in memory, so that a call can have settings of its own while others use the model."""

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from hf_mod.model.modeling_mod import MoDForCausalLM


def view_of(model: MoDForCausalLM) -> MoDForCausalLM:
    """The model in `eval()`, with the same tensors and hooks, but with its own configs and choice of engine.

    If the model is in `eval()` already, the backbone's modules are shared too, and with them all that an engine has
    prepared.
    """
    training = any(module.training for module in model.modules())
    view = _copy(model, children=training)
    if not training:
        view.model = _copy(model.model, children=False)
    view.config = view.model.config = copy.copy(model.config)
    view.generation_config = copy.deepcopy(model.generation_config)
    for module in view, view.model:
        vars(module).pop("forward", None)  # offloading binds one to the original, which would read its own config
    return view


def without_routing(model: MoDForCausalLM) -> MoDForCausalLM:
    view = view_of(model)
    view.set_budget(1.0)
    view.set_prompt_budget(None)
    return view


def stock_twin(model: MoDForCausalLM) -> PreTrainedModel:
    """Transformers' own model for the backbone, sharing its weights."""
    backbone = model.model.backbone
    with torch.device("meta"):
        stock = AutoModelForCausalLM.from_config(copy.deepcopy(backbone.config), trust_remote_code=False)
    setattr(stock, stock.base_model_prefix, backbone)
    stock.lm_head, stock.generation_config = model.lm_head, model.generation_config
    return stock.eval()


def _copy(module: Any, children: bool) -> Any:
    twin = copy.copy(module)
    twin.training, twin._buffers = False, dict(module._buffers)  # a dynamic RoPE replaces its buffer as it runs
    twin._modules = {
        name: _copy(child, True) if children and child is not None else child for name, child in module._modules.items()
    }
    return twin
