"""A routed model around a dense model's own modules."""

import copy

import torch
from transformers import PreTrainedModel

from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.modeling_mod import MoDForCausalLM


def cast_weights(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Unlike `.to(dtype)`, this leaves RoPE's frequencies in full precision, as loading does."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)


def without_backbone(config: MoDConfig) -> MoDForCausalLM:
    """A routed model with fresh routing on the CPU. Its backbone and head are on the meta device."""
    with torch.device("meta"):
        model = MoDForCausalLM(copy.deepcopy(config))
    for routing in model.model.routing_modules().values():
        routing.to_empty(device="cpu")
    model.initialize_weights()
    return model


def attach_routing(dense: PreTrainedModel, config: MoDConfig) -> MoDForCausalLM:
    """A routed model with fresh routers, around the dense model's own modules."""
    model = without_backbone(config)
    decoder, config = model.model, model.config
    decoder.backbone, model.lm_head = dense.base_model, dense.get_output_embeddings()
    config.text_config, config.dtype = dense.config, dense.dtype
    config.text_config.name_or_path = ""
    config._attn_implementation_internal = dense.config._attn_implementation
    # An offloaded embedding is on the meta device, so only its output shows where it runs.
    device = dense.get_input_embeddings()(
        torch.zeros(0, dtype=torch.long, device="cpu" if dense.device.type == "meta" else dense.device)
    ).device
    for routing in decoder.routing_modules().values():
        routing.to(device)
    model.generation_config = dense.generation_config
    return model.eval()
