"""Sources in memory, as people have them: wrapped, adapted or pruned. Nothing here changes the caller's model."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.hooks import remove_hook_from_module
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_mod.checkpoint.source.model_location import ModelLocation
from hf_mod.checkpoint.source.weights import short_name
from hf_mod.checkpoint.stored import WEIGHT_FILES, Stored, fetch_weights, in_folder, open_weights
from hf_mod.model.errors import MoDError
from hf_mod.model.families import family_named


def unwrapped(model: Any) -> PreTrainedModel:
    """The Transformers model inside `torch.compile`, DDP or PEFT. An adapter's layers are still in it."""
    inner = model
    while not isinstance(inner, PreTrainedModel):
        if any(config.is_prompt_learning for config in getattr(inner, "peft_config", {}).values()):
            raise MoDError("This adapter learns a prompt, which cannot be merged into the weights.")
        children = dict(inner.named_children())
        if len(children) != 1 or not children.keys() <= {"_orig_mod", "module", "base_model", "model"}:
            raise MoDError(f"A {type(model).__name__} is not a Transformers model.")
        (inner,) = children.values()
    if inner.get_output_embeddings() is None:
        raise MoDError(f"A {type(inner).__name__} has no language-model head. Use AutoModelForCausalLM.")
    return inner


def twin(model: PreTrainedModel) -> PreTrainedModel:
    """A copy in `eval()` whose parameters are its own objects, over the same memory."""
    if any(parameter.is_meta for parameter in model.parameters()):
        raise MoDError("Part of the model is offloaded. Convert it from its folder or Hub id instead.")
    copied = copy.deepcopy(model, {id(p): nn.Parameter(p.detach(), requires_grad=False) for p in model.parameters()})
    for parent in list(copied.modules()):
        for name, child in list(parent.named_children()):
            setattr(parent, name, getattr(child, "_orig_mod", child))
    return remove_hook_from_module(copied, recurse=True).eval()


def is_adapted(module: nn.Module) -> bool:
    return any(type(each).__module__.startswith("peft.") for each in module.modules())


def merged(model: PreTrainedModel) -> PreTrainedModel:
    """A twin with the active adapters folded into its weights."""
    model = twin(model)
    _merge_below(model)
    return model


def _merge_below(parent: nn.Module) -> None:
    for name, child in list(parent.named_children()):
        while type(child).__module__.startswith("peft."):
            child = _without_adapter(child)
            setattr(parent, name, child)
        _merge_below(child)


def _without_adapter(layer: Any) -> nn.Module:
    for module in layer.modules():  # merging writes in place, and the memory is the caller's, or a tied head's too
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(parameter.clone(), requires_grad=False))
    try:
        if hasattr(layer, "unload_and_optionally_merge_module"):
            return layer.unload_and_optionally_merge_module(merge=True, safe_merge=True, adapter_names=None)
        if not layer.merged:
            layer.merge(safe_merge=True)
        return layer.get_base_layer()
    except (AttributeError, NotImplementedError, ValueError) as error:
        raise MoDError(f"The adapter cannot be merged into the weights: {error}") from error


def tensors_of(model: nn.Module) -> dict[str, Stored]:
    return {name: Stored.like(t, partial(t.to, "cpu", copy=True)) for name, t in model.state_dict().items()}


def describe_layers(config: PreTrainedConfig, model: PreTrainedModel) -> None:
    """Make the config describe the layers as they run, after some have been deleted, repeated or reordered."""
    layers = list(getattr(model.get_decoder(), family_named(config.model_type).layers))
    if config.model_type != "gpt2":  # the others stop at the config's depth, even if they have more
        layers = layers[: config.num_hidden_layers]
    if not all(getattr(module, "is_causal", True) for layer in layers for module in layer.modules()):
        raise MoDError("The model's attention has is_causal turned off. Only causal models can be routed.")
    config.num_hidden_layers = len(layers)
    if getattr(config, "layer_types", None):  # the stock pass takes these by position
        config.layer_types = config.layer_types[: len(layers)]
    if getattr(config, "no_rope_layers", None):
        config.no_rope_layers = [int(layer.self_attn.use_rope) for layer in layers]
    if hasattr(config, "mlp_only_layers"):
        plain = [index for index, layer in enumerate(layers) if not hasattr(layer.mlp, "experts")]
        config.mlp_only_layers, config.decoder_sparse_step = plain, 1


def possible_locations(model: PreTrainedModel) -> list[ModelLocation]:
    """Where it may have been loaded from. A model remembers its folder or repo, but no subfolder or revision."""
    if not (name := model.name_or_path):
        return []
    root = ModelLocation(name)
    tops: dict[Path, str | None] = {Path(name): None}
    if not root.is_local:
        cache = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"), "snapshots")
        tops = {top: top.name for top in sorted(cache.glob("*"))}
    folders = {
        file.parent: ModelLocation(name, file.parent.relative_to(top).as_posix(), revision)
        for top, revision in tops.items()
        for depth in range(3)
        for file in sorted(top.glob("*/" * depth + "config.json"))
        if any(any(file.parent.glob(f"{single}*")) for single in WEIGHT_FILES)
    }
    if len(folders) > 1:
        folders = {folder: place for folder, place in folders.items() if _holds(folder, model)} or folders
    return list(folders.values()) or [root]


def _holds(folder: Path, model: PreTrainedModel) -> bool:
    """Whether the tensors that both have are the same."""
    own = {short_name(name): tensor for name, tensor in model.state_dict().items()}
    try:
        stored = open_weights(fetch_weights(folder, in_folder(folder)))
    except MoDError:
        return False
    pairs = [(own[short_name(name)], tensor) for name, tensor in stored.items() if short_name(name) in own]
    return bool(pairs) and all(torch.equal(ours.cpu(), theirs.read().to(ours.dtype)) for ours, theirs in pairs)
