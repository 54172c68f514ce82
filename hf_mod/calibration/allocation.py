"""Sharing a budget out among the units."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hf_mod.model.budgets import runs_dense
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.flops import Costs

QUANTILES = 1000
LEAST_OPEN = 0.01  # a unit that a smaller share of a prompt would run is closed to it, and then needs no router


def spend(config: MoDConfig, prompt: bool, budget: float, family: Callable[[float], Tensor]) -> Tensor:
    """The capacities `family(t)` that spend `budget`. They must rise as `t` goes from 0 to 1. A dense unit gets 1."""
    costs = Costs(config)
    if budget == 1:
        return torch.ones(len(costs.units))

    def snapped(t: float) -> list[float | None]:
        shares = (0.0 if prompt and share < LEAST_OPEN else share for share in family(t).tolist())
        return [None if runs_dense(config, share) else share for share in shares]

    return torch.tensor([1.0 if capacity is None else capacity for capacity in costs.solve(budget, snapped)])


def summarise(log_damage: Tensor) -> Tensor:
    return log_damage.float().cpu().quantile(torch.linspace(0, 1, QUANTILES))


def by_damage(config: MoDConfig, prompt: bool, log_damage: Tensor) -> Tensor:
    """[budgets, units]. Skip where the predicted damage for each FLOP saved is under one price for the whole model.

    `log_damage` is [units, QUANTILES].
    """
    costs = Costs(config)
    saved = torch.tensor([costs.at_capacity(unit, 1.0) - costs.at_capacity(unit, 0.0) for unit in costs.units])
    worth = log_damage - saved.clamp(min=1).log()[:, None]
    high, low = float(worth.max()) + 0.1, float(worth.min()) - 0.1

    def capacities(t: float) -> Tensor:  # the soft edge makes the budget continuous in the price
        return torch.sigmoid(200 * (worth - (high + t * (low - high)))).mean(1)

    budgets = config.prompt_budgets if prompt else config.budgets
    return torch.stack([spend(config, prompt, budget, capacities) for budget in budgets])


def shifted(config: MoDConfig, prompt: bool, before: Tensor, learned: dict[float, Tensor]) -> Tensor:
    """[budgets, units]. Carry what training did to the capacities at a few rising budgets over to all the others."""
    odds, budgets = torch.logit(before, 0.005), config.prompt_budgets if prompt else config.budgets
    moves = torch.stack([torch.logit(row, 0.005) - odds[budgets.index(at)] for at, row in learned.items()])
    odds += torch.tensor(np.array([np.interp(budgets, list(learned), unit) for unit in moves.T.numpy()])).T
    if prompt:  # the router of a closed unit has learnt nothing
        odds[before == 0] = -torch.inf

    def capacities(row: Tensor, t: float) -> Tensor:
        return torch.sigmoid(row + 40 * (t - 0.5))

    rows = zip(budgets, odds, strict=True)
    return torch.stack([spend(config, prompt, budget, partial(capacities, row)) for budget, row in rows])
