"""From a checkpoint and some settings to a student and its text."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast

from hf_mod.checkpoint.configs import adapter_base, read_config, routed_config
from hf_mod.checkpoint.devices import dtype_name, pick_dtype
from hf_mod.checkpoint.loading import load_model
from hf_mod.checkpoint.names import Name
from hf_mod.checkpoint.text import FEWEST_TOKENS, check_enough, window_length
from hf_mod.convert.calibration import calibrate
from hf_mod.convert.sampling import default_tokens, sample_windows
from hf_mod.convert.source import attach_routing, cast_weights
from hf_mod.data import Example, Packed
from hf_mod.finetune import scratch
from hf_mod.finetune.batches import Batches, whole_windows
from hf_mod.finetune.processes import Processes
from hf_mod.finetune.settings import BUDGET_RANGE, Settings
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.errors import MoDError
from hf_mod.model.modeling_mod import MoDForCausalLM

MOST_SAMPLED_WINDOWS = 256


def plan(model: Name, settings: Settings) -> tuple[MoDConfig, Settings]:
    """The config to train, and the settings with the defaults that depend on the model."""
    if adapter_base(model) is not None:
        raise MoDError(f"{model} is an adapter. Fine-tune its base model, or one that was saved without --adapter.")
    config = scratch.fresh_config(model, settings) if settings.from_scratch else _stored_config(model, settings)
    if settings.hold_budget is not None:
        config.hold_budget = settings.hold_budget
    config.check()
    own = config.target_budget(config.budget)
    if config.is_calibrated and (config.budget == 1 or (config.selection == "threshold" and own > 0.995)):
        raise _nothing_to_train(own)
    if settings.adapter and _amounts(routed_config(model, None)) != _amounts(config):
        raise MoDError(
            "An adapter has no config, so it keeps its base model's budget, capacity and hold_budget, and needs that "
            "model calibrated. Convert with those settings, or leave out --adapter."
        )
    span = settings.budget_range
    if span is not None:
        config.check_budget(span[0])
        if not span[0] <= own <= span[1]:
            raise MoDError(f"--budget-range {span[0]:g} {span[1]:g} must include the budget, {own:g}.")
    elif config.selection == "threshold" and settings.has_original(config):
        span = [min(own, max(BUDGET_RANGE[0], config.budgets[0])), max(own, BUDGET_RANGE[1])]
    if settings.anneal and (config.selection != "topk" or config.budget == 1):
        raise MoDError('--anneal lowers the capacity of top-k routing (the "paper" preset). This run has none.')
    settings = replace(settings, budget=config.budget, budget_range=span, length=window_length(config, settings.length))
    return config, scratch.with_defaults(settings, config)


def _stored_config(model: Name, settings: Settings) -> MoDConfig:
    """That of a converted model, at the budget or capacity to train for."""
    if read_config(model)["model_type"] != MoDConfig.model_type:
        raise MoDError(
            f"{model} is not a routed model. Convert it first: hf-mod convert {model} OUT. "
            "To train a fresh model of its shape, add --from-scratch."
        )
    config = routed_config(model, None)
    if config.int8:
        raise MoDError(
            f"{model} is quantised, so it cannot be trained. Fine-tune the original, and quantise the result."
        )
    if not config.is_calibrated:  # it takes its preset's default amount, and a grid of budgets
        config = MoDConfig.from_dict(config.to_dict() | {"budget": None, "budgets": None} | settings.amount)
        if config.budget == 1:
            raise _nothing_to_train(1.0)
    elif settings.capacity is not None:
        config.set_capacity(settings.amount["capacity"])
    elif settings.budget is not None:
        config.budget = settings.budget
    return config


def _nothing_to_train(budget: float) -> MoDError:
    return MoDError(f"At budget {budget:g} no token is skipped, so there is nothing to train. Lower --budget.")


def _amounts(config: MoDConfig) -> tuple[Any, ...]:
    return config.budget, config.capacity, config.hold_budget


def load_models(
    model: Name, config: MoDConfig, dense: Name | None, settings: Settings, processes: Processes
) -> tuple[MoDForCausalLM, MoDForCausalLM | None, Settings]:
    """The model and, unless that is its own teacher, the teacher. Sharding moves them to the device in pieces."""
    device = "cpu" if processes.sharded else processes.device
    dtype = pick_dtype(settings.dtype, processes.device)
    if settings.from_scratch:
        routed = scratch.fresh_model(config, settings.seed).to(device)
    else:
        routed = load_model(model, device, dtype).requires_grad_(False)
    dtype = dtype_name(dtype if isinstance(dtype, torch.dtype) else routed.dtype)
    precision, teacher = settings.mixed_precision, None
    if dense is not None or (settings.train == "all" and settings.has_original(config)):
        teacher = load_model(dense or model, device, dtype)
        if not isinstance(teacher, MoDForCausalLM):
            teacher = attach_routing(teacher, MoDConfig(text_config=teacher.config, bypass_rank=0))
        teacher.requires_grad_(False).set_budget(1.0)
    if settings.train == "all" and dtype != "float32":  # small updates would be rounded away in half precision
        cast_weights(routed, torch.float32)
        precision = precision or {"bfloat16": "bf16", "float16": "fp16"}.get(dtype)
    return routed, teacher, replace(settings, dtype=dtype, mixed_precision=precision or "no")


def check_shardable(model: Name, settings: Settings) -> None:
    if settings.data is None or not (settings.from_scratch or routed_config(model, None).is_calibrated):
        raise MoDError(
            "A sharded run needs --data, and a calibrated model. `hf-mod convert --device-map auto` makes one."
        )


def sampled_text(
    model: MoDForCausalLM, tokenizer: Any, settings: Settings, wanted: int, processes: Processes
) -> Sequence[Example]:
    """The seed differs from `convert`'s. One process samples for all, since rounding could make two differ."""
    count = min(wanted or MOST_SAMPLED_WINDOWS, MOST_SAMPLED_WINDOWS) + settings.eval_windows
    sample = partial(sample_windows, model, tokenizer, count, settings.length or 0, settings.seed + 1)
    return whole_windows(processes.from_main(sample))


def check_length(text: Packed) -> None:
    check_enough(sum(int(example.real.sum()) for example in islice(text, FEWEST_TOKENS)))  # each has one at least


def set_routing(
    model: MoDForCausalLM, config: MoDConfig, batches: Batches | None, processes: Processes, folder: Path
) -> None:
    """Put the model at the budget to train for. If it has no calibration, it gets that on `batches` now.

    Without them, the table gets only its shape: a checkpoint is about to fill it.
    """
    calibrated, table = model.config.is_calibrated, model.model.budget_table
    for name in ("budgets", "budget", "capacity", "hold_budget"):
        setattr(model.config, name, getattr(config, name))
    if calibrated or not config.is_calibrated:  # the latter is a dense model from scratch
        return
    if batches is None:
        table.capacities, table.thresholds = torch.zeros(2, len(config.budgets), len(config.routed_units())).unbind()
        table.to(processes.device)
        return
    if processes.main:
        windows = batches.windows(-(-default_tokens(config) // batches.length))
        calibrate(model, windows, folder, batches.seed)
    tables = processes.from_main(lambda: (table.capacities.cpu(), table.thresholds.cpu()))
    table.capacities, table.thresholds = (tensor.to(processes.device) for tensor in tables)
    broadcast([parameter.data for parameter in model.model.routes.parameters()])
