"""Sharing a budget out among the units."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hf_mod.model.budgets import runs_dense
from hf_mod.model.configuration_mod import MoDConfig
from hf_mod.model.flops import Costs

QUANTILES = 1000


def _spend(config: MoDConfig, budget: float, family: Callable[[float], Tensor]) -> Tensor:
    """The capacities `family(t)` that spend `budget`. They must rise as `t` goes from 0 to 1. A dense unit gets 1."""
    costs = Costs(config)
    if budget == 1:
        return torch.ones(len(costs.units))
    solved = costs.solve(budget, lambda t: [None if runs_dense(config, c) else c for c in family(t).tolist()])
    return torch.tensor([1.0 if capacity is None else capacity for capacity in solved])


def summarise(log_damage: Tensor) -> Tensor:
    return log_damage.float().quantile(torch.linspace(0, 1, QUANTILES, device=log_damage.device)).cpu()


def by_damage(config: MoDConfig, log_damage: Tensor) -> Tensor:
    """[budgets, units]. Skip where the predicted damage for each FLOP saved is under one price for the whole model.

    `log_damage` is [units, QUANTILES].
    """
    costs = Costs(config)
    saved = torch.tensor([costs.at_capacity(unit, 1.0) - costs.at_capacity(unit, 0.0) for unit in costs.units])
    worth = log_damage - saved.clamp(min=1).log()[:, None]
    high, low = float(worth.max()) + 0.1, float(worth.min()) - 0.1

    def capacities(t: float) -> Tensor:  # the soft edge makes the budget continuous in the price
        return torch.sigmoid(200 * (worth - (high + t * (low - high)))).mean(1)

    return torch.stack([_spend(config, budget, capacities) for budget in config.budgets])


def shifted(config: MoDConfig, before: Tensor, learned: dict[float, Tensor]) -> Tensor:
    """[budgets, units]. Carry what training did to the capacities at a few rising budgets over to all the others."""
    odds = torch.logit(before, 0.005)
    moves = torch.stack([torch.logit(row, 0.005) - odds[config.budgets.index(at)] for at, row in learned.items()])
    odds += torch.tensor(np.array([np.interp(config.budgets, list(learned), unit) for unit in moves.T.numpy()])).T
    return torch.stack(
        [
            _spend(config, budget, lambda t, row=row: torch.sigmoid(row + 40 * (t - 0.5)))  # type: ignore[misc]
            for budget, row in zip(config.budgets, odds, strict=True)
        ]
    )
