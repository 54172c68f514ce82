"""The PyTorch reference: PyTorch modules, one unit at a time. It defines the model, and it is the one that trains."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .decoder import Decoder
from .engine import ForwardPass, Result
from .flops import Unit
from .selection import Decision, Group, Rule
from .trainers import within
from .units import Stage
from .unrouted import backbone_can_run, run_backbone


class TorchEngine:
    name = "torch"
    device_type: str | None = None

    def refusal(self, decoder: Decoder, forward: ForwardPass, named: bool) -> str | None:
        return None

    def matmul(self, module: nn.Module, x: Tensor) -> Tensor | None:
        return None

    def forget(self, decoder: Decoder) -> None:
        """It keeps nothing between passes."""

    def run(self, decoder: Decoder, forward: ForwardPass) -> Result:
        if forward.batch.order.is_cuda and backbone_can_run(decoder, forward):
            return run_backbone(decoder, forward)  # a GPU waits for launches, and the backbone makes the fewest
        batch, cache, layers = forward.batch, forward.cache, decoder.layer_adapters()
        x = decoder.embed(batch) if forward.stream is None else forward.stream
        in_place = not (forward.wants_states or torch.is_grad_enabled())
        x = x.clone() if in_place else x  # it may be the caller's
        checkpointing = decoder.gradient_checkpointing and forward.learning and torch.is_grad_enabled()
        decisions: dict[Unit, Decision] = {}
        states: list[Tensor] = []
        router_logits: list[Tensor] = []
        for unit in forward.units:
            if forward.wants_states and unit.attends:
                states.append(batch.unflatten(x))
            layer, store = layers[unit.layer], None if cache is None else cache.layers[unit.layer]
            stage = Stage(decoder.config, layer, unit.kind, batch, store, in_place, _rule(forward, unit))
            stage.wanted = forward.wanted if unit.layer == len(layers) - 1 else None
            run = partial(_run_stage, decoder, forward, unit, stage)
            recompute = checkpointing and layer.module.gradient_checkpointing  # every_n_layers leaves some out
            run = partial(decoder._gradient_checkpointing_func, run) if recompute else run
            x, logits, *decision = within(layer.module, run, x)
            if logits is not None:
                router_logits.append(logits)
            if decision:
                decisions[unit] = Decision(*decision)
        hidden = decoder.final_norm(x) if forward.stream is None else x
        return Result(hidden, lambda: decisions, states, router_logits, spared=forward.wanted is not None)


def _rule(forward: ForwardPass, unit: Unit) -> Rule | None:
    if (replay := forward.replay) is not None:
        return lambda margin: replay[unit]
    if (thresholds := forward.thresholds) is not None:
        return lambda margin: (margin > thresholds[forward.units.index(unit)]) | forward.batch.first
    return partial(forward.hold.keep, unit) if forward.hold is not None and unit in forward.settings else None


def _groups(decoder: Decoder, forward: ForwardPass, unit: Unit) -> list[Group]:
    prompt, groups = forward.prompt, []
    if unit in forward.settings:
        others = None if prompt is None else ~prompt.tokens
        groups.append(Group(decoder.routes[unit.name], forward.settings[unit], others))
    if prompt is not None and unit in prompt.settings:
        groups.append(Group(decoder.prompt_routes[unit.name], prompt.settings[unit], prompt.tokens))
    return groups


def _run_stage(decoder: Decoder, forward: ForwardPass, unit: Unit, stage: Stage, x: Tensor) -> Any:
    """The new stream, the experts' logits or None, and any decision: flat, as gradient checkpointing needs."""
    if forward.learning or forward.wants_router_logits:
        stage = replace(stage, router_logits=[])
    decision: tuple[Tensor, ...] = ()
    if groups := _groups(decoder, forward, unit):
        x, decision = stage.routed(x, groups, forward.topk, forward.masked)
    else:
        x = stage.dense(x)
    return x, stage.router_logits[0] if stage.router_logits else None, *decision
