"""The plain path: PyTorch modules, one unit at a time. It defines the model, and it is the one that trains."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .engine import Request, Result
from .flops import Unit
from .selection import Decision, Group, Rule
from .trainers import within
from .units import Stage


class PlainEngine:
    name = "torch"
    device_type: str | None = None

    def refusal(self, decoder: Any, request: Request, named: bool) -> str | None:
        return None

    def product(self, module: nn.Module, x: Tensor) -> Tensor | None:
        return None

    def forget(self, decoder: Any) -> None:
        """It keeps nothing between passes."""

    def run(self, decoder: Any, request: Request) -> Result:
        batch, cache, layers = request.batch, request.cache, decoder.stock_layers()
        x = decoder.embed(batch) if request.stream is None else request.stream
        in_place = not (request.wants_states or torch.is_grad_enabled())
        x = x.clone() if in_place else x  # it may be the caller's
        checkpointing = decoder.gradient_checkpointing and request.learning and torch.is_grad_enabled()
        decisions: dict[Unit, Decision] = {}
        states: list[Tensor] = []
        router_logits: list[Tensor] = []
        for unit in request.units:
            if request.wants_states and unit.attends:
                states.append(batch.unflatten(x))
            layer, store = layers[unit.layer], None if cache is None else cache.layers[unit.layer]
            stage = Stage(decoder.config, layer, unit.kind, batch, store, in_place, _rule(request, unit))
            stage.wanted = request.wanted if unit.layer == len(layers) - 1 else None
            run = partial(_run_stage, decoder, request, unit, stage)
            recompute = checkpointing and layer.module.gradient_checkpointing  # every_n_layers leaves some out
            run = partial(decoder._gradient_checkpointing_func, run) if recompute else run
            x, logits, *decision = within(layer.module, run, x)
            if logits is not None:
                router_logits.append(logits)
            if decision:
                decisions[unit] = Decision(*decision)
        hidden = decoder.final_norm(x) if request.stream is None else x
        return Result(hidden, lambda: decisions, states, router_logits, spared=request.wanted is not None)


def _rule(request: Request, unit: Unit) -> Rule | None:
    if (replay := request.replay) is not None:
        return lambda margin: replay[unit]
    if (thresholds := request.thresholds) is not None:
        return lambda margin: (margin > thresholds[request.units.index(unit)]) | request.batch.first
    return partial(request.hold.keep, unit) if request.hold is not None and unit in request.settings else None


def _groups(decoder: Any, request: Request, unit: Unit) -> list[Group]:
    prompt, groups = request.prompt, []
    if unit in request.settings:
        others = None if prompt is None else ~prompt.tokens
        groups.append(Group(decoder.routes[unit.name], request.settings[unit], others))
    if prompt is not None and unit in prompt.settings:
        groups.append(Group(decoder.prompt_routes[unit.name], prompt.settings[unit], prompt.tokens))
    return groups


def _run_stage(decoder: Any, request: Request, unit: Unit, stage: Stage, x: Tensor) -> Any:
    """The new stream, the experts' logits or None, and any decision: flat, as gradient checkpointing needs."""
    if request.learning or request.wants_router_logits:
        stage = replace(stage, router_logits=[])
    decision: tuple[Tensor, ...] = ()
    if groups := _groups(decoder, request, unit):
        x, decision = stage.routed(x, groups, request.topk, request.masked)
    else:
        x = stage.dense(x)
    return x, stage.router_logits[0] if stage.router_logits else None, *decision
