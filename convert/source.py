"""The dense model that is being converted: a folder, a Hub id, or a model in memory."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel

from hf_mod.checkpoint.configs import read_config
from hf_mod.checkpoint.devices import pick_device, pick_dtype
from hf_mod.checkpoint.loading import load_model
from hf_mod.checkpoint.names import Name, explained, public_name
from hf_mod.checkpoint.stored import stored_tensors
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.errors import MoDError
from hf_mod.model.families import family_named
from hf_mod.model.modeling_mod import MoDForCausalLM


class Source:
    """Opening one reads only its config, and refuses what cannot be converted."""

    def __init__(self, source: Name | PreTrainedModel) -> None:
        self.model: PreTrainedModel | None = None
        if isinstance(source, PreTrainedModel):
            self.model, self.location, fields = source, source.name_or_path, source.config.to_dict()
            if source.get_output_embeddings() is None:
                raise MoDError(f"A {type(source).__name__} has no language-model head. Use AutoModelForCausalLM.")
        elif isinstance(source, torch.nn.Module):
            raise MoDError(f"A {type(source).__name__} is not a Transformers model. Merge any adapter into it first.")
        else:
            self.location, fields = str(source), read_config(source)
        self.name = public_name(self.location) if self.location else None
        self._label = self.location or "The model"
        if fields["model_type"] == MoDConfig.model_type:
            raise MoDError(f"{self._label} is already converted. Use --budget, or `hf-mod finetune`, to change it.")
        family_named(fields["model_type"])
        if fields.get("quantization_config"):
            raise MoDError(f"{self._label} is quantised. Convert the original weights, and quantise the result.")
        self.config: PreTrainedConfig
        if self.model is None:
            with explained(source):
                self.config = AutoConfig.from_pretrained(self.location, trust_remote_code=False)
        else:
            self.config = copy.deepcopy(self.model.config)
        self.config.name_or_path = ""  # it could be a local path
        vars(self.config).pop("auto_map", None)  # the backbone is always Transformers' own class

    def generation_config(self) -> GenerationConfig:
        if self.model is not None:
            return copy.deepcopy(self.model.generation_config)
        try:
            return GenerationConfig.from_pretrained(self.location)
        except OSError:
            return GenerationConfig.from_model_config(self.config)

    def load(self, device: Any, dtype: Any, device_map: Any = None) -> PreTrainedModel:
        """A frozen copy in `eval()`, which the caller may change."""
        if self.model is None:
            options = {} if device_map is None else {"device_map": device_map}
            return load_model(self.location, device, dtype, **options).requires_grad_(False)
        model, device = copy.deepcopy(self.model), pick_device(device or self.model.device)
        if (dtype := pick_dtype(dtype, device)) != "auto":
            cast_weights(model, dtype)
        return (model if hasattr(model, "hf_device_map") else model.to(device)).requires_grad_(False).eval()

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Every stored tensor, one at a time, by its stored name."""
        if self.model is not None:
            for name, tensor in self.model.state_dict().items():
                if tensor.is_meta:
                    raise MoDError("Part of the model is offloaded. Convert it from its folder or Hub id instead.")
                yield name, tensor
            return
        yield from stored_tensors(self.location)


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
