"""The stops of the slider, and one causal forward pass at each."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from hf_mod.model.cache import cache_bytes
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.flops import Unit
from hf_mod.model.modeling_mod import MoDForCausalLM

CAPACITIES = 0.0625, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875


class Stop(NamedTuple):
    budget: float | None  # None runs a top-k model at its own capacity
    capacity: float | None = None


def slider_stops(model: MoDForCausalLM) -> tuple[Stop, list[Stop]]:
    """The model's own setting, and all stops in rising order. The last one turns routing off."""
    config: Any = model.config
    dense = Stop(1.0)
    if config.selection != "topk":
        own = Stop(config.budget)
        return own, [Stop(budget) for budget in sorted({config.budget, *config.budgets})]
    known = model.model.budget_table.capacities.cpu().double().mean(1).numpy()  # at each of `config.budgets`
    capacity = float(
        np.mean(config.unit_capacities()) if config.budget is None else np.interp(config.budget, config.budgets, known)
    )
    own = dense if config.budget == 1 else Stop(config.budget, capacity)
    stops = {own} - {dense} | {
        Stop(float(np.interp(other, known, config.budgets)), other)
        for other in CAPACITIES
        if other >= known[0] and abs(other - capacity) > 0.005
    }
    return own, [*sorted(stops, key=lambda stop: stop.capacity or 0), dense]


def _units(config: MoDConfig) -> list[Unit]:
    """Every unit, routed or not, in the order of the map's columns."""
    kinds = ["block"] if config.units == ["block"] else ["attention", "mlp"]
    units = [Unit(layer, kind) for kind in kinds for layer in range(config.num_hidden_layers)]
    routed = config.routed_units()
    return [Unit(u.layer, "experts") if u.kind == "mlp" and (u.layer, "experts") in routed else u for u in units]


def columns(config: MoDConfig) -> list[dict[str, Any]]:
    routed, names = config.routed_units(), {"attention": "Attention", "mlp": "MLP", "experts": "MLP", "block": "Block"}
    return [{"layer": unit.layer, "kind": names[unit.kind], "routed": unit in routed} for unit in _units(config)]


@torch.no_grad()
def run_pass(model: MoDForCausalLM, ids: list[int], stop: Stop) -> dict[str, Any]:
    """What ran, and its cost. A column's "scores" and "thresholds" are None where no router is at work."""
    config, inputs = model.config, torch.tensor([ids], device=model.device)
    output = model.model(inputs, budget=stop.budget, use_cache=True, output_routing=True, return_dict=True)
    report, units = output.routing, _units(config)
    settings = [None] * len(report.units) if stop.budget == 1 else model.model.budget_table(config, stop.budget)

    ran = torch.ones(len(units), len(ids), dtype=torch.float64)
    scores: list[list[float | None] | None] = [None] * len(units)
    thresholds: list[float | None] = [None] * len(units)
    for index, (unit, setting) in enumerate(zip(config.routed_units(), settings, strict=True)):
        if setting is not None:
            column = units.index(unit)
            ran[column] = report.shares[index, 0]
            scores[column] = [_rounded(score) for score in (report.margins[index, 0] + setting.threshold).tolist()]
            thresholds[column] = _rounded(setting.threshold)

    depths = (ran.sum(0) / (len(units) // config.num_hidden_layers)).tolist()
    label = f"Budget {stop.budget:g}" if stop.capacity is None else f"Capacity {stop.capacity:.3g}"
    return {
        "label": "Routing off" if stop.budget == 1 else label,
        "tick": "off" if stop.budget == 1 else label.split()[1],
        "budget": stop.budget,
        "ran": ["".join(map(str, column)) for column in ran.ceil().int().tolist()],
        "scores": scores,
        "thresholds": thresholds,
        "depths": depths,
        "scale": _scale(depths, config.num_hidden_layers),
        "shares": [round(share, 4) for share in (report.flops[0] / report.dense_flops[0]).tolist()],
        "flops": float(report.flops.sum()),
        "cache_bytes": cache_bytes(output.cache),
    }


def _scale(depths: list[float], layers: int) -> tuple[float, float]:
    """The depths of the palest and the strongest shade. The first token runs everything, and would flatten the rest."""
    others = set(depths[1:])
    return (min(others), max(others)) if len(others) > 1 else (0, layers)


def _rounded(value: float) -> float | None:
    return round(value, 3) if math.isfinite(value) else None  # float16 can overflow, and JSON has no NaN
