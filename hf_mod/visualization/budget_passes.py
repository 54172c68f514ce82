"""The stops of the slider, and one causal forward pass at each."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hf_mod.evaluation.scoring import LOGIT_ROWS
from hf_mod.model.budgets import NONE_PASS
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.flops import Unit
from hf_mod.model.kv_cache import cache_bytes
from hf_mod.model.modeling_mod import MoDForCausalLM

CAPACITIES = 0.0625, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875


class Stop(NamedTuple):
    budget: float | None  # None runs a top-k model at its own capacity
    capacity: float | None = None
    prompt_budget: float | None = None

    @property
    def is_dense(self) -> bool:
        return self.budget == 1 and self.prompt_budget in (None, 1)

    @property
    def label(self) -> str:
        if self.is_dense:
            return "Routing off"
        if self.prompt_budget is not None:
            return f"Prompt budget {self.prompt_budget:g}"
        return f"Budget {self.budget:g}" if self.capacity is None else f"Capacity {self.capacity:.3g}"


def slider_stops(model: MoDForCausalLM) -> tuple[Stop, list[Stop]]:
    """The model's own setting, and all stops in rising order. The last one turns off what the slider sets."""
    config: Any = model.config
    if config.prompt_budget is not None:
        budgets = sorted({config.prompt_budget, *(config.prompt_budgets or ())})
        return Stop(config.budget, None, config.prompt_budget), [Stop(config.budget, None, each) for each in budgets]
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
def run_pass(
    model: MoDForCausalLM, ids: list[int], stop: Stop, parts: list[dict[str, Any]], dense: Tensor
) -> dict[str, Any]:
    """What ran, and its cost. `parts` is empty, or else the routed prompt, its tail and the answer.

    `dense` is the last hidden state with routing off, to judge the predictions by: the answer's, or else all.

    A column's "prompt_thresholds" hold for the routed prompt, and its "thresholds" for all other tokens. They are None
    where no router is at work, and its "scores" where neither is. A "closed" column runs for no routed prompt token.
    """
    config, decoder, inputs = model.config, model.model, torch.tensor([ids], device=model.device)
    prompt = {"prompt_budget": stop.prompt_budget, "prompt_length": parts[1]["end"]} if parts else {}
    output = decoder(inputs, budget=stop.budget, use_cache=True, output_routing=True, return_dict=True, **prompt)
    report, units = output.routing, _units(config)
    own = decoder.settings(stop.budget)
    for_prompt = {} if stop.prompt_budget is None else decoder.prompt_settings(stop.prompt_budget)
    thresholds, prompt_thresholds = (
        [settings[unit].threshold if unit in settings else None for unit in units] for settings in (own, for_prompt)
    )

    ran = torch.ones(len(units), len(ids), dtype=torch.float64)
    scores: list[list[float | None] | None] = [None] * len(units)
    for index, unit in enumerate(config.routed_units()):
        if unit in own or unit in for_prompt:
            column = units.index(unit)
            ran[column] = report.shares[index, 0]
            passed = torch.where(report.prompt[0], prompt_thresholds[column] or 0.0, thresholds[column] or 0.0)
            scores[column] = list(map(_rounded, (report.margins[index, 0] + passed).tolist()))

    depths = (ran.sum(0) / (len(units) // config.num_hidden_layers)).tolist()
    flops, dense_flops, spans = report.flops[0], report.dense_flops[0], [slice(p["start"], p["end"]) for p in parts]
    return {
        "label": stop.label,
        "tick": stop.label.split()[-1],
        "budget": stop.budget,
        "prompt_budget": stop.prompt_budget,
        "ran": ["".join(map(str, column)) for column in ran.ceil().int().tolist()],
        "scores": scores,
        "thresholds": list(map(_rounded, thresholds)),
        "prompt_thresholds": list(map(_rounded, prompt_thresholds)),
        "closed": [threshold == NONE_PASS for threshold in prompt_thresholds],
        "depths": depths,
        "scale": _scale(depths, config.num_hidden_layers),
        "shares": [round(share, 4) for share in (flops / dense_flops).tolist()],
        "part_shares": [_rounded(float(flops[span].sum() / dense_flops[span].sum())) for span in spans],
        "flops": float(flops.sum()),
        "cache_bytes": cache_bytes(output.cache),
        **_quality(
            model, *(each[0, parts[1]["end"] - 1 if parts else 0 :] for each in (output.last_hidden_state, dense))
        ),
    }


@torch.no_grad()
def dense_states(model: MoDForCausalLM, ids: list[int]) -> Tensor:
    return model.model(torch.tensor([ids], device=model.device), budget=1.0, return_dict=True).last_hidden_state


def _quality(model: MoDForCausalLM, routed: Tensor, dense: Tensor) -> dict[str, float | None]:
    kl = agreed = 0.0
    for pair in zip(routed.split(LOGIT_ROWS), dense.split(LOGIT_ROWS), strict=True):
        ours, theirs = (model.head(states).float().log_softmax(-1) for states in pair)
        kl += float((theirs.exp() * (theirs - ours)).sum())
        agreed += int((ours.argmax(-1) == theirs.argmax(-1)).sum())
    return {"kl": _rounded(max(kl, 0.0) / len(dense)), "agreement": agreed / len(dense)}


def _scale(depths: list[float], layers: int) -> tuple[float, float]:
    """The depths of the palest and the strongest shade. The first token runs everything, and would flatten the rest."""
    others = set(depths[1:])
    return (min(others), max(others)) if len(others) > 1 else (0, layers)


def _rounded(value: float | None) -> float | None:
    """JSON has no NaN, which a score in float16 can come to, and the share of a part without tokens."""
    return round(value, 3) if value is not None and math.isfinite(value) else None
