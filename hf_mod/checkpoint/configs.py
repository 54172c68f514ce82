"""Reading a model's config, without its weights and without running its code."""

import copy
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig

from hf_mod.arguments.checks import Capacity, check_amount
from hf_mod.checkpoint.names import HUB_ID, Name, explained, read_json
from hf_mod.model.configuration_mod import AUTO, MoDConfig, PromptBudget
from hf_mod.model.errors import MoDError
from hf_mod.model.families import family_named
from hf_mod.model.modeling_mod import MoDForCausalLM

_SIZES = {
    **dict.fromkeys(("num_hidden_layers", "n_layer", "num_attention_heads", "num_key_value_heads", "n_head"), 10**4),
    **dict.fromkeys(("hidden_size", "n_embd", "intermediate_size", "head_dim", "vocab_size"), 10**7),
    **dict.fromkeys(("max_position_embeddings", "n_positions"), 10**10),
}


def adapter_base(name: Name) -> str | None:
    """If `name` is the folder of a PEFT adapter, the model that it goes over."""
    file = Path(name, "adapter_config.json")
    if not file.is_file() or Path(name, "config.json").is_file():
        return None
    return base_of(name, file)


def base_of(name: Name, file: Path) -> str:
    """The model that the adapter `name`, whose config is `file`, goes over."""
    base = read_json(file).get("base_model_name_or_path")
    if not isinstance(base, str) or not (Path(base, "config.json").is_file() or HUB_ID.fullmatch(base)):
        raise MoDError(
            f"{name} is an adapter for {base}, which is not there. Correct base_model_name_or_path in {file}."
        )
    return base


def read_config(name: Name, **access: Any) -> dict[str, Any]:
    """The model's config.json. None of its code is run. `access` can name a Hub model's subfolder and revision."""
    path = Path(name)
    if path.is_file():
        raise MoDError(f"{name} is a file. Give the model's folder, or its Hub id.")
    if path.is_dir() and not (path / "config.json").is_file():
        raise MoDError(f"{name} has no config.json, so it is not a Transformers model folder.")
    if not path.is_dir() and not HUB_ID.fullmatch(str(name)):
        raise MoDError(f"There is no folder {name}. Give a model's folder, or its Hub id.")
    with explained(name):
        try:
            config = PreTrainedConfig.get_config_dict(str(name), **access)[0]
        except OSError:
            if path.is_dir():
                raise
            raise MoDError(
                f"{name} is neither a folder nor a model that could be fetched from the Hub. "
                "Check the name and the connection; a private or gated model needs `hf auth login`."
            ) from None
    if not isinstance(config.get("model_type"), str):
        raise MoDError(f"{name} has no config.json that names a model_type, so it is not a Transformers model.")
    _check_sizes(name, config)
    return config


def _check_sizes(name: Name, config: dict[str, Any]) -> None:
    """Building a model from an absurd size would divide by zero, or never end."""
    for field, most in _SIZES.items():
        if (size := config.get(field)) is not None and not (type(size) is int and 0 < size <= most):
            raise MoDError(f"In the config of {name}, {field} must be a whole number from 1 to {most:,}, not {size!r}.")
    if isinstance(inner := config.get("text_config"), dict):
        _check_sizes(name, inner)


def plain_outputs(config: PreTrainedConfig) -> None:
    """Undo what a config asks a forward pass to return by default, which would break the commands or slow them."""
    for each in config, config.get_text_config():
        each.return_dict, each.output_hidden_states, each.output_attentions = True, False, False


def routed_config(
    model: Name | MoDForCausalLM,
    budget: float | None,
    capacity: Capacity | None = None,
    prompt_budget: PromptBudget | None = None,
) -> MoDConfig:
    """The config of a converted model, once it is clear that the model can run at these settings."""
    check_amount(budget, capacity)
    if isinstance(model, MoDForCausalLM):
        model._note_training()
        config = model.config
    elif isinstance(model, torch.nn.Module):
        raise MoDError(f"A {type(model).__name__} is not a routed model. Convert it first, with hf_mod.convert.")
    elif (base := adapter_base(model)) is not None:
        config = routed_config(base, None)
        config.backbone_trained = True
    elif read_config(model)["model_type"] != MoDConfig.model_type:
        raise MoDError(f"{model} is not a routed model. Convert it first: hf-mod convert {model} OUT")
    else:
        with explained(model):
            config = AutoConfig.from_pretrained(str(model), trust_remote_code=False)
    if budget is not None:
        config.check_budget(budget)
    config.check_prompt_budget(prompt_budget)
    if prompt_budget == AUTO and (config.budget if budget is None else budget) != 1:
        raise MoDError("--prompt-budget auto skims only at budget 1.0. Give --budget 1.0 with it.")
    if capacity is not None:
        copy.deepcopy(config).set_capacity(capacity)
    return config


def is_unconverted(model: Name | MoDForCausalLM) -> bool:
    """Whether this names a dense checkpoint, or an adapter for one."""
    if isinstance(model, torch.nn.Module):
        return False
    return read_config(adapter_base(model) or model)["model_type"] != MoDConfig.model_type


def runnable_config(
    model: Name | MoDForCausalLM,
    budget: float | None,
    capacity: Capacity | None = None,
    prompt_budget: PromptBudget | None = None,
) -> MoDConfig:
    """As `routed_config`, for a command that also runs a model that was never converted, at budget 1.0."""
    if isinstance(model, MoDForCausalLM) or not is_unconverted(model):
        return routed_config(model, budget, capacity, prompt_budget)
    check_amount(budget, capacity)
    base = adapter_base(model) or model
    family_named(read_config(base)["model_type"])
    with explained(model):
        config = unrouted_config(AutoConfig.from_pretrained(str(base), trust_remote_code=False))
    config.check_budget(1.0 if budget is None else budget)
    config.check_prompt_budget(prompt_budget)
    if capacity is not None:
        config.check_capacity(capacity)
    return config


def unrouted_config(dense: PreTrainedConfig) -> MoDConfig:
    """For a dense model as it is: it runs at budget 1.0 alone, and has no bypasses to take memory."""
    config = MoDConfig(text_config=dense, budget=1.0, budgets=[1.0], bypass_rank=0)
    config._unconverted = True
    return config
